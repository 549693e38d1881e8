"""Mosaic GPU kernels for Hopper. Pallas itself is imported only when one is used."""
