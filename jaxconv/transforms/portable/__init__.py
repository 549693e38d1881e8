"""The part of `with_numerics` that gives every floating-point primitive fixed bits."""
