"""Convolution kernels that are generated for the host's CPU with LLVM, and called by XLA."""
