"""Convolutions in pure JAX: lowerings, the choice between them, and tiling."""
