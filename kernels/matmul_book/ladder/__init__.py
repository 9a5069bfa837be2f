"""The kernels, one file a version. Each differs from the one before by one idea."""
