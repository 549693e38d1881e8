"""Results and error bounds in NumPy. It shares no arithmetic with the code that it checks.

Each oracle class holds one call, and computes chosen rows of its output. `jaxconv.testing` has
the public functions.
"""
