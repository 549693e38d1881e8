"""Rewriting a JAX function so that jaxconv runs its convolutions and dots."""
