"""What is added to Numba: passes over its IR, and 16-bit floats."""
