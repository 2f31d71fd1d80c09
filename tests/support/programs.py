import os
import shutil

import pytest


def find_program(*names):
    """The path of the first that is installed. With none, a test skips, but in CI it fails."""
    for name in names:
        if path := shutil.which(name):
            return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]} on the PATH")
