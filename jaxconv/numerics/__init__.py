"""Rounding and the epilogue, written once for XLA and for Pallas kernels."""
