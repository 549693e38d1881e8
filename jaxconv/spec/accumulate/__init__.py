"""The ways to sum: their properties, the tensor cores that some emulate, and their orders."""
