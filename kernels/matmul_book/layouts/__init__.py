"""Pure index arithmetic: where an element lives in shared memory, in registers and in the grid.

Kernels, the simulator and the figures all call these functions. Most use operators alone, so
they take plain integers, NumPy arrays or a kernel's run-time values alike.
"""
