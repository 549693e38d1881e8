"""The rules for JAX's transformations that the primitives share."""
