"""What only a checkout uses: recording results, rerunning notebooks, and fitting."""
