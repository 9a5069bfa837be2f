"""The GPU as instructions see it: threads, barriers, memories, engines, and their hazards."""
