"""The way of one call of `matmul` or `gemm`."""
