"""Each agent that earlyfill can set up has a file in agents/, named after its command.

In its strings, `$url` is the proxy's address, `$key` a placeholder, and `$here` that folder.
`$model` is the model's name. `$escaped_model` is that inside a JSON string, and `$quoted_model` the
whole string.
"""

import json
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template

from pydantic import BaseModel, ConfigDict

from .commands import model_in

_HERE = Path(__file__).with_name("agents")
_ASKING = ("-h", "--help", "-v", "-V", "--version")


class Agent(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str
    api: str = "/v1/chat/completions"
    address_variable: str = ""  # if the user has pointed this elsewhere, the agent is left alone
    provider_flags: list[str] = []  # and so it is with any of these
    provider_variables: list[str] = []  # or these
    subcommands: list[str] = []  # or these, which need no model
    model_variable: str = ""  # in which the user may have named one
    prefix_tokens: int  # a little under what precedes the task
    arguments: list[str] = []  # these go before the user's
    model_arguments: list[str] = []  # and so do these, unless the user's name a model
    variables: dict[str, str] = {}  # the user's own win
    cache_variables: dict[str, str] = {}  # for a local engine, and any program: it may be a wrapper

    def needs_set_up(self, command: Sequence[str], variables: Mapping[str, str]) -> bool:
        flags = {each.partition("=")[0] for each in command[1:]}
        is_chat = not {*command[1:2]} & {*self.subcommands, *_ASKING}
        has_provider = flags & {*self.provider_flags} or any(
            map(variables.get, self.provider_variables)
        )
        return is_chat and not has_provider

    def users_model(self, command: Sequence[str], variables: Mapping[str, str]) -> str:
        named = model_in(command) or variables.get(self.model_variable, "")
        return named.removeprefix("earlyfill/")

    def set_up(
        self, command: Sequence[str], variables: Mapping[str, str], url: str, model: str, key: str
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command and the variables for this launch."""
        quoted = json.dumps(model, ensure_ascii=False)
        values = {"url": url, "key": key, "here": str(_HERE), "model": model}
        values |= {"quoted_model": quoted, "escaped_model": quoted[1:-1]}
        added = self.arguments + self.model_arguments * (not model_in(command))
        arguments = [Template(each).substitute(values) for each in added]
        ours = {name: Template(each).substitute(values) for name, each in self.variables.items()}
        theirs = {name: value for name, value in variables.items() if value or name not in ours}
        return [command[0], *arguments, *command[1:]], ours | theirs


@cache
def all_agents() -> dict[str, Agent]:
    return {each.stem: Agent(**tomllib.loads(each.read_text())) for each in _HERE.glob("*.toml")}


def agent_for(command: Sequence[str]) -> Agent | None:
    name = Path(command[0]).name.lower()
    return all_agents().get(name.removesuffix(".exe").removesuffix(".cmd"))
