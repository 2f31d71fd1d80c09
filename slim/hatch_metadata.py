"""Gives earlyfill-slim the metadata of earlyfill, so that versions are kept in one place."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class SlimMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        full = tomllib.loads(Path(self.root, "../pyproject.toml").read_text(encoding="utf-8"))
        project, left_out = full["project"], full["tool"]["earlyfill"]["not-in-slim"]
        metadata.update({name: project[name] for name in metadata["dynamic"]})
        metadata["dependencies"] = [
            each for each in project["dependencies"] if Requirement(each).name not in left_out
        ]
        metadata["dependencies"].append("click>=8.5.1")  # whose --version finds us by our package
