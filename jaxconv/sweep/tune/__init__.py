"""Checks and times candidate configs of the Hopper kernels, for `jaxconv tune`."""
