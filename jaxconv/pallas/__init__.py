"""Mosaic GPU kernels for Hopper. Pallas itself is imported only when one is used.

They have been interpreted and compiled for sm_90a, but never run on a GPU.
"""
