"""Makes a flag of each setting."""

from typing import Any, Literal, get_args, get_origin

import click
from pydantic import SecretStr, ValidationError

from ..errors import SetupError
from ..settings import Settings


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def settings_flags() -> list[click.Parameter]:
    """Flags have no defaults of their own, so one that is left out leaves room for its variable."""
    flags: list[click.Parameter] = []
    for name, field in Settings.model_fields.items():
        if SecretStr in get_args(field.annotation):
            continue
        kind = get_origin(field.annotation)
        default = "" if field.default in (None, (), {}) else f"  [default: {field.default}]"
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"}  # or with true or false
        flags.append(
            click.Option(
                [flag(name)],
                metavar="|".join(get_args(field.annotation))
                if kind is Literal
                else "[true|false]"
                if field.annotation is bool
                else "VALUE",
                multiple=kind is tuple,
                **(bare if field.annotation is bool else {}),
                help=f"{field.description}{default}",
            )
        )
    return flags


def read_settings(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value not in (None, ())})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise SetupError(f"{problem}.") from None
        name = str(error["loc"][0])
        raise SetupError(f"{flag(name)} (EARLYFILL_{name.upper()}): {problem}.") from None
