"""Computes any `Sum` one tile at a time: exactly, sequentially, or in the hardware's order."""
