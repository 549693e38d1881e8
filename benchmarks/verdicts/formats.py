"""Roundings between float32 and the narrower formats."""

import ml_dtypes  # noqa: F401  It gives NumPy the name "bfloat16".
import numpy as np

DTYPES = ("float32", "float16", "bfloat16")
FRACTION_BITS = {"float32": 23, "float16": 10, "bfloat16": 7}
_TF32_MASK = np.uint32(0xFFFFE000)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the nearest values of `dtype`, as float32."""
    return values.astype(dtype).astype(np.float32)


def truncated(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns float32 values rounded toward zero, in `dtype`."""
    nearest = values.astype(dtype)
    codes = nearest.view(f"uint{8 * nearest.itemsize}")
    return (codes - (np.abs(nearest.astype(np.float32)) > np.abs(values))).view(dtype)


def truncated_to_tf32(values: np.ndarray) -> np.ndarray:
    """Returns float32 values without the 13 low bits, which a tensor core ignores."""
    return (values.view(np.uint32) & _TF32_MASK).view(np.float32)


def rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """Returns the nearest TF32 values, with ties away from zero as in PTX's `cvt.rna`."""
    return ((values.view(np.uint32) + np.uint32(0x1000)) & _TF32_MASK).view(np.float32)
