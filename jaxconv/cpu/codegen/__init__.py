"""Generates and compiles vector code with LLVM. Nothing here is specific to convolutions."""
