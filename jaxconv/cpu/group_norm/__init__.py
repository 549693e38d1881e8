"""The CPU kernels of `group_norm`."""
