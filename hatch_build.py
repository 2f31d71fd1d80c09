"""Builds the widget and the pages into the package."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class FrontendHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        npm = shutil.which("npm")
        if not npm:
            raise SystemExit("Building earlyfill's widget needs Node.js 20 or later, with npm.")
        for arguments in (["ci", "--no-audit", "--no-fund", "--include=dev"], ["run", "build"]):
            subprocess.run([npm, *arguments], cwd=Path(__file__).parent / "frontend", check=True)
