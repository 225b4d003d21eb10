"""Compiling, caching and feeding numba kernels."""
