"""Fused kernels for layers whose torch implementations are limited by memory bandwidth.

The Numba kernels run only during CPU training, and their results do not depend on the thread count. Each replaces a
torch layer, which runs everywhere else (GPUs, evaluation, export) and is the reference in the kernel's tests.
"""
