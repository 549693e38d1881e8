"""Two benchmarks of `jaxconv.testing.verify`: `faults` and `false_alarms`.

Their kernels share no arithmetic with jaxconv, so that a mistake cannot hide by being in both.
"""
