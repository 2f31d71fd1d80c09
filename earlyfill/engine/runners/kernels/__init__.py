"""This package is the CPU forward pass for the Llama family, compiled by Numba.

Every sum is exact, or runs in an order that depends on neither the batch nor the threads. So a
token's logits have the same bits however its prompt was cut into chunks.

The products with quantised weights are generated for LLVM directly, for the types that a model has:
`quants` describes the types, `dots` the instructions, and `products` the loops.
"""
