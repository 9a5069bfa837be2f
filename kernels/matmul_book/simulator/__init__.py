"""The CPU back end: runs a kernel's own Python, one coroutine for each GPU thread."""
