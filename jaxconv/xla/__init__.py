"""Convolutions in pure JAX: the lowerings, the choice between them, and tiling."""
