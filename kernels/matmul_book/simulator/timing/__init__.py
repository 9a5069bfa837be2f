"""A time for a launch, with no GPU.

`dry_run` notes what a few threads do, `cache` says how much of it reaches DRAM, `replay` queues it
on one multiprocessor, and `estimate` adds up the waves. `cards` has all the constants.
"""
