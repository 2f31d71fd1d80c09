"""This package is the CPU forward pass for the Llama family, compiled by Numba.

Every sum runs in float32, in an order that depends on neither the batch nor the threads. So a
token's logits have the same bits however its prompt was cut into chunks.
"""
