"""This module makes a command-line flag of each setting."""

import os
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from ..discovery import identify
from ..errors import SetupError
from ..settings import Settings, without_secrets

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
UNIDENTIFIED = (
    "{} isn't an engine that earlyfill knows, so it is treated as a service that bills. If it is "
    "your own, give --backend self-hosted."
)
_EPILOG = f"""Each flag is also an environment variable: --max-tokens is EARLYFILL_MAX_TOKENS.
Secrets are only variables: {", ".join(_SECRETS)}."""


class SettingsCommand(click.Command):
    def __init__(self, name: str, shown: dict[str, str] | None = None, **arguments: Any) -> None:
        """If the settings that are `shown` are given, each with its help, the others are hidden."""
        self._groups: dict[str, list[click.Parameter]] = {
            str(group.__doc__): [_option(*each) for each in group.model_fields.items()]
            for group in Settings.__bases__
            if issubclass(group, BaseModel) and group is not BaseSettings
        }
        options = [option for group in self._groups.values() for option in group]
        own = arguments.get("params") or []
        self._groups["This command"] = [each for each in own if isinstance(each, click.Option)]
        if shown:
            named = {each.name: each for each in options if isinstance(each, click.Option)}
            for setting, text in shown.items():
                named[setting].help = text
            listed = [named[each] for each in shown]
            self._groups = {"This command": [*listed, *self._groups["This command"]]}
        arguments.update(params=[*own, *options], epilog=arguments.get("epilog") or _EPILOG)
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


def is_given(flags: dict[str, Any], name: str) -> bool:
    variables = {each.upper() for each, value in os.environ.items() if value}
    return bool(flags.get(name)) or f"EARLYFILL_{name.upper()}" in variables


def read_identified(flags: dict[str, Any]) -> Settings:
    """Read the settings, and find out which engine is at their address if they don't say."""
    if is_given(flags, "backend") or not is_given(flags, "backend_url"):
        settings = read_settings(flags)
        is_named = settings.backend == "llama-server" and settings.backend_url
        engine = identify(settings.backend_url[0]) if is_named else None
        is_swap = engine and engine.product == "llama-swap"
        return read_settings(flags | {"backend": "self-hosted"}) if is_swap else settings
    urls = read_settings(flags | {"backend": "llama-server"}).backend_url  # which takes any flag
    if not (engine := next(filter(None, map(identify, urls)), None)):
        raise SetupError(
            f"Nothing answers at {without_secrets(urls[0])}. Start the engine first, or say which "
            "it is with --backend."
        )
    if engine.backend == "openai":
        click.echo(UNIDENTIFIED.format(engine.place), err=True)
    return read_settings(flags | {"backend": engine.backend})
