"""This module compiles the products for each type of weights that a model has, when it loads."""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

from . import processor
from .dots import DotPath
from .products import write_module
from .quants import Quant


class Routines(NamedTuple):
    multiply: int  # the address of the function
    read: int
    engine: Any  # it owns their code


@cache
def compile_routines(quant: Quant, path: DotPath) -> Routines:
    engine = compile_module(write_module(quant, path))
    address = engine.get_function_address
    return Routines(address("multiply"), address("read"), engine)


def compile_module(source: str) -> Any:
    """Only machine code is optimised. The source is written as it should run."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(processor.NAME, processor.FEATURES, opt=3, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    return engine
