"""Converts between NumPy arrays and PyTorch's tensors, with bfloat16 and fp8."""

import importlib
from typing import Any

import numpy as np

from jaxconv.spec import formats

# PyTorch cannot hand these to NumPy, so they go by way of float32, which holds them all.
_NARROW = ("bfloat16", *formats.FP8_DTYPES, formats.E8M0)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def to_numpy(value: Any) -> np.ndarray:
    """Returns a NumPy, JAX or PyTorch array, on any device, as a NumPy array."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor, dtype = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
    if dtype in _NARROW:
        return tensor.float().numpy().astype(dtype)
    return (tensor.resolve_conj() if dtype in formats.COMPLEX_DTYPES else tensor).numpy()


def to_torch(array: np.ndarray) -> Any:
    """Returns a CPU tensor. Only a function that asks for tensors makes jaxconv import PyTorch."""
    torch, dtype = importlib.import_module("torch"), array.dtype.name
    if dtype != formats.E8M0:  # PyTorch has no arithmetic for types of under a byte.
        dtype = formats.read_as(dtype)
    wide = array.astype(np.float32 if dtype in _NARROW else dtype, copy=False)
    return torch.from_numpy(wide).to(getattr(torch, dtype))
