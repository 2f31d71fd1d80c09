"""This module makes a command-line flag of each setting."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from ..errors import SetupError
from ..settings import Settings

_VALUE_NAMES = {
    int: "N",
    float: "NUMBER",
    Path: "PATH",
    ByteSize: "SIZE",
    dict: "JSON",
    bool: "[true|false]",
}
_SECRETS = [
    f"EARLYFILL_{name.upper()}"
    for name, field in Settings.model_fields.items()
    if SecretStr in get_args(field.annotation)
]
_EPILOG = f"""Each flag is also an environment variable: --max-tokens is EARLYFILL_MAX_TOKENS.
Secrets are only variables: {", ".join(_SECRETS)}."""


class SettingsCommand(click.Command):
    def __init__(self, name: str, **arguments: Any) -> None:
        self._groups: dict[str, list[click.Parameter]] = {
            str(group.__doc__): [_option(*each) for each in group.model_fields.items()]
            for group in Settings.__bases__
            if issubclass(group, BaseModel) and group is not BaseSettings
        }
        options = [option for group in self._groups.values() for option in group]
        own = arguments.get("params") or []
        self._groups["This command"] = [each for each in own if isinstance(each, click.Option)]
        arguments.update(params=[*own, *options], epilog=_EPILOG)
        super().__init__(name, **arguments)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        own = [*self._groups["This command"], self.get_params(context)[-1]]
        for heading, options in (self._groups | {"This command": own}).items():
            with formatter.section(heading):
                formatter.write_dl([*filter(None, (o.get_help_record(context) for o in options))])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str, field: FieldInfo) -> click.Option:
    """Make a setting's flag. It has no default, which would hide the environment variable."""
    default = "" if field.default in (None, (), {}) else f"  [default: {field.default}]"
    may_stand_alone: dict[str, Any] = {"is_flag": False, "flag_value": "true"}
    return click.Option(
        [_flag(name)],
        metavar="URL" if name.endswith("_url") else _value_name(field.annotation),
        multiple=get_origin(field.annotation) is tuple,
        help=f"{field.description}{default.lower() if field.annotation is bool else default}",
        **(may_stand_alone if field.annotation is bool else {}),
    )


def _value_name(annotation: Any) -> str:
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Literal:
        return f"[{'|'.join(inner)}]"
    if kind in _VALUE_NAMES:
        return _VALUE_NAMES[kind]
    return _value_name(inner[0]) if inner else "TEXT"


def read_settings(flags: dict[str, Any], kind: type[Settings] = Settings) -> Settings:
    try:
        return kind(**{name: value for name, value in flags.items() if value not in (None, ())})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise SetupError(f"{problem}.") from None
        name = str(error["loc"][0])
        raise SetupError(f"{_flag(name)} (EARLYFILL_{name.upper()}): {problem}.") from None
