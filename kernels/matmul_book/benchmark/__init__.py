"""Timing the kernels beside cuBLAS, and the files that keep the results."""
