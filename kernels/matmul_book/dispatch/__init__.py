"""The way of one call of `matmul` or `gemm`.

`api` takes it, and `replay` repeats it if it has been seen before. Otherwise `request` validates
it and describes it as a `Problem`, `plan` chooses the back end and the family of kernels,
`repacking` copies what that family cannot address, and the family launches. `factors` rounds
`alpha` and `beta`, for both ways. `lengths` gives `replay` a known call at a new length.

Under torch.compile, `traced` first makes the call one of the `operators` in a graph.

A kernel of the caller's own takes a shorter way: `arguments` checks its arrays, and `padding` is
the caller's means of repacking.
"""
