"""Mosaic GPU kernels for Hopper. Only `kernel` imports Pallas, and only when it is used."""
