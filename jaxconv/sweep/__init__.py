"""Runs many problems: checks them, times them, tunes kernels for them, or writes them out."""
