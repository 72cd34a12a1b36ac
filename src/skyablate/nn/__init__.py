"""Layers, blocks, attention, fusion and their kernels."""
