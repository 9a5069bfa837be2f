"""Numba's Python without Numba: its numbers, arrays and functions, run on the machine."""
