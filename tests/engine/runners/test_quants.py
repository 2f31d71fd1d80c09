"""Quantised weights on the kernels, against the gguf package's own reading of each type."""

import ctypes
import random

import gguf
import numpy as np
import pytest
from llvmlite import binding
from transformers.integrations.gguf import read_gguf_metadata

from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.dots import PORTABLE, usable_paths
from earlyfill.engine.runners.kernels.from_gguf import GgufWeights
from earlyfill.engine.runners.kernels.packing import Projection, pack_matrices
from earlyfill.engine.runners.kernels.products import write_module
from earlyfill.engine.runners.kernels.quants import QUANTS
from earlyfill.engine.runners.kernels.rounding import SPAN, round_row, rounded_bytes
from earlyfill.engine.runners.kernels.vectors import WIDTH
from tests.support.cuts import check_same_bits
from tests.support.gguf_files import VOCABULARY, random_blocks, save_mixed_gguf

MIXED = [*(quant.name for quant in QUANTS), "F16", "BF16", "F32"]
each_path = pytest.mark.parametrize("path", usable_paths(), ids=lambda path: path.name)
each_quant = pytest.mark.parametrize("quant", QUANTS, ids=lambda quant: quant.name)


def runner_of(file, path=None, threads=1):
    return KernelRunner(GgufWeights(file, read_gguf_metadata(file)[0]).pack(path), threads)


def call(address, *arguments):
    integers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(integers))(int(address))(*map(int, integers))


@each_path
@each_quant
def test_products_are_exact_even_with_the_largest_codes_and_inputs(quant, path):
    rng, inputs = np.random.default_rng(0), 768 if quant.inputs == 256 else 288
    blocks = random_blocks(rng, quant.name, WIDTH, inputs)
    for name in set(quant.block.names) - {"scale", "minimum", "factors"}:
        blocks.view(quant.block)[name][0] = 0x7F7F7F7F if name == "signed" else 0xFFFFFFFF
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType(quant.ggml_type))
    projection = Projection(quant, WIDTH, inputs, lambda: blocks)
    packed = pack_matrices(projection, projection, [[projection]], path)
    matrix = packed.matrices[0, 0]

    # These inputs lose nothing in rounding: each span is whole numbers up to 127, times a scale.
    whole = rng.integers(-127, 128, (7, inputs // SPAN, SPAN))
    whole[..., 0], whole[0], whole[1] = 127, 127, -127
    x = (whole * 2.0 ** rng.integers(-9, -5, (7, inputs // SPAN, 1))).reshape(7, -1).astype("f4")
    x[2, :SPAN] = 0
    rounded = np.zeros(rounded_bytes(7, inputs), np.uint8)
    for row in range(7):
        round_row(x, row, inputs, rounded)
    expected = 1 + x.astype("f8") @ weights.T
    for rows in (1, 2, 4, 5, 7):
        sums = np.ones((7, WIDTH), np.float32)
        call(matrix["multiply"], matrix["address"], inputs, rounded, rows, sums)
        np.testing.assert_allclose(sums[:rows], expected[:rows], rtol=1e-5, atol=5e-5)
        assert (sums[rows:] == 1).all()

    call(matrix["read"], matrix["address"], inputs, WIDTH - 3, read := np.zeros(inputs, np.float32))
    np.testing.assert_array_equal(read, weights[WIDTH - 3])


@each_path
@pytest.mark.parametrize("seed", range(2))
def test_any_cuts_neighbours_forks_and_rollbacks_give_the_same_bits(tmp_path, path, seed):
    """The cold pass takes the fastest path, so this also shows that all paths agree."""
    rng = random.Random(seed)
    file = save_mixed_gguf(tmp_path, rng.sample(MIXED, len(MIXED)))
    check_same_bits(runner_of(file, path, threads=2 + seed), runner_of(file), rng, rows=1500)


@pytest.mark.parametrize(
    "extra", [{}, {"output.weight": (VOCABULARY, 256)}], ids=["tied", "untied"]
)
def test_logits_are_near_those_of_the_same_file_unpacked_to_float32(tmp_path, extra):
    tokens = random.Random(0).choices(range(VOCABULARY), k=50)
    actual, expected = (
        runner.run([Chunk(runner.new_cache(), 0, tokens, range(len(tokens)))])[0]
        for runner in (
            runner_of(save_mixed_gguf(tmp_path, MIXED, unpacked=unpacked, extra=extra))
            for unpacked in (False, True)
        )
    )
    assert 0 < (actual - expected).std() < 0.04 * expected.std()


@each_quant
def test_the_portable_path_compiles_to_arms_vector_instructions(quant):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
    assembly = machine.emit_assembly(binding.parse_assembly(write_module(quant, PORTABLE)))
    assert "\tmla\tv" in assembly
