"""Rounding and the epilogue (bias, residual, norm, activation), shared by every back end."""
