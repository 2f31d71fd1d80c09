"""This module says which of the engine's other routes a client may reach through earlyfill."""

import re

from ..settings import Settings

# These only compute or describe.
_OPEN = {
    "GET": r"/v1/models(/.+)?|/api/(tags|ps|version)",
    "POST": r"/v1/(embeddings|completions|moderations|rerank|images/generations"
    r"|audio/(speech|transcriptions|translations)|messages/count_tokens|responses/input_tokens)"
    r"|/api/(generate|embed|embeddings|show)|/(tokenize|detokenize)",
}
# An engine might resolve any of these to another route than the one that was checked.
_AMBIGUOUS = re.compile(r"/\.{0,2}(/|$)|[%\\?#;\x00-\x20\x7f]")


def may_pass(method: str, path: str, settings: Settings) -> bool:
    """A route that the operator names passes with every method, and with all paths below it."""
    if not path or _AMBIGUOUS.search(path):
        return False
    is_open = re.fullmatch(_OPEN.get("GET" if method == "HEAD" else method, ""), path)
    named = (each.rstrip("/*") for each in settings.pass_route)
    return bool(is_open) or any(f"{path}/".startswith(f"{each}/") for each in named)
