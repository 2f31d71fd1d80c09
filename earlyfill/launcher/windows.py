"""Windows runs a .cmd file through cmd.exe, which would act on an argument's `&` or `%`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from ..errors import SetupError

# npm's and pnpm's shims end by starting one file, given relative to their own folder.
_SHIM_TARGET = re.compile(r'"%~?dp0%?\\([^"%]+\.(?:[cm]?js|exe))"\s+%\*', re.IGNORECASE)
_SPECIAL = re.compile(r'["%&|<>^!\r\n]')


def without_cmd(program: Path, arguments: Sequence[str]) -> list[str]:
    """Return a command that gets these very arguments. If there is none, raise SetupError."""
    if program.suffix.lower() not in (".cmd", ".bat"):
        return [str(program), *arguments]
    if named := _SHIM_TARGET.search(program.read_text(errors="replace")):
        target = program.parent.joinpath(*PureWindowsPath(named[1]).parts)
        own_node = program.with_name("node.exe")
        node = str(own_node) if own_node.exists() else shutil.which("node") or "node"
        return [*[node] * (target.suffix.lower() != ".exe"), str(target), *arguments]
    if any(map(_SPECIAL.search, arguments)):
        raise SetupError(
            f"{program.name} is a batch file, so cmd.exe would act on the special characters in "
            "its arguments. Name the program that it starts instead."
        )
    return [str(program), *arguments]
