import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from earlyfill.engine.runners.kernels.vectors import WIDTH, exp, kernel, load, store


@kernel
def exp_in_place(values):
    for at in range(0, len(values), WIDTH):
        store(values, at, exp(load(values, at)))


def test_exp_is_as_precise_as_float32():
    values = np.linspace(-80, 80, 1000 * WIDTH, dtype=np.float32)
    expected = np.exp(values.astype(np.float64))
    exp_in_place(values)
    np.testing.assert_allclose(values, expected, rtol=2e-7)


def test_exp_of_a_masked_score_is_exactly_zero():
    values = np.resize(np.float32([-np.inf, -88, -1e30]), WIDTH)
    exp_in_place(values)
    assert not values.any()


def test_the_kernels_are_right_at_the_width_of_other_processors(tmp_path):
    """LLVM splits vectors to suit the processor, here one with neither AVX nor float16."""
    root = Path(__file__).parents[3]
    for name in ("benchmarks", "earlyfill", "tests"):
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(root / "pyproject.toml", tmp_path)
    source = tmp_path / "earlyfill/engine/runners/kernels/vectors.py"
    other = 32 if WIDTH == 16 else 16
    source.write_text(re.sub(r"(?m)^WIDTH = .*", f"WIDTH = {other}", source.read_text()))
    check = "from earlyfill.engine.runners.kernels.vectors import WIDTH; import pytest, sys; "
    check += f"assert WIDTH == {other}; sys.exit(pytest.main(sys.argv[1:]))"
    tests = ["tests/engine/runners/test_runners.py", "tests/engine/test_disk_cache.py"]
    tests += ["tests/engine/runners/test_quants.py"]
    tests += ["-k", "not (one_forward_pass or test_transformers or arms)"]
    oldest = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", check, *tests], cwd=tmp_path, env=oldest, check=True)
