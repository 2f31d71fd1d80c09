"""Prints the protocol's TypeScript types, made from the Python ones. `make protocol` runs this."""

import json
import subprocess
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from earlyfill import protocol

_FRONTEND = Path(__file__).parent
_BANNER = "// Generated from earlyfill/protocol.py by `make protocol`. Don't edit it.\n"


class _Schema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # or every field would get a type of its own

    def field_is_required(self, field: Any, total: bool) -> bool:
        """The server sends its defaults too. A client may leave them out, but for `type`."""
        if self.mode == "serialization":
            return not field.get("serialization_exclude_if")
        is_tag = field["schema"].get("schema", {}).get("type") == "literal"
        return is_tag or super().field_is_required(field, total)

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """A field that may be absent is never null as well."""
        model = super().model_schema(schema)
        if "description" in model:  # its further paragraphs are about Python
            model["description"] = model["description"].partition("\n\n")[0]
        for name in model["properties"].keys() - model.get("required", ()):
            choices = model["properties"][name].get("anyOf", [])
            choices[:] = [each for each in choices if each != {"type": "null"}]
        return model


def typescript() -> str:
    unions: list[tuple[str, Literal["validation", "serialization"], TypeAdapter[Any]]] = [
        ("ClientMessage", "validation", TypeAdapter(protocol.ClientMessage)),
        ("ServerMessage", "serialization", TypeAdapter(protocol.ServerMessage)),
    ]
    roots, definitions = TypeAdapter.json_schemas(unions, schema_generator=_Schema)
    named = [{"title": name, **schema} for (name, _), schema in roots.items()]
    schema = {"title": "Message", "anyOf": named, **definitions}
    flags = ["--bannerComment=", "--additionalProperties=false", "--ignoreMinAndMaxItems"]
    constants = [
        f"export const VERSION = {protocol.VERSION};",
        f"export const MODES = {json.dumps(get_args(protocol.Mode))} as const;",
    ]
    source = "\n".join([_BANNER, *constants, "", _run("json2ts", flags, json.dumps(schema))])
    return _run("biome", ["format", "--stdin-file-path=messages.ts"], source)


def _run(tool: str, flags: list[str], source: str) -> str:
    command = [str(_FRONTEND / "node_modules" / ".bin" / tool), *flags]
    return subprocess.check_output(command, input=source, encoding="utf-8", cwd=_FRONTEND)


if __name__ == "__main__":
    print(typescript(), end="")
