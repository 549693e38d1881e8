"""The public functions: they check arguments, build a spec and choose an implementation."""
