"""Tensor cores in NumPy: their arithmetic for arrays and for scalars, and the order of a sum."""
