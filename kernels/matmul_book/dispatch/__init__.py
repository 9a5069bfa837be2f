"""The way of any call: `matmul`, `gemm`, `attention`, `run`, or an `operator` of the reader's.

`replay` describes a call, and repeats its launches if it has seen one like it. Otherwise the call
checks its `operands`, and `replay.perform` gives it one of the `workspaces` to launch in, and
remembers what it did. Under torch.compile, `traced` first makes the call a node of the graph.

`gemm/` and `attention` plan the book's own calls, with `repacking` for arrays that a kernel cannot
address. `launches` runs the reader's, and `padding` is their means of repacking. `operator` runs
their function, `recording` finds whether that can be replayed, and `autotune` picks its settings.
"""
