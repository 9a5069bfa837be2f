"""The hardware's instructions, one module a family.

Each is defined once: its PTX text, which the compiler uses, above a few lines of Python that say
what it does, which the simulator runs.
"""
