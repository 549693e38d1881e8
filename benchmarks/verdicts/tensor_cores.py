"""Matrix products as NVIDIA's tensor cores sum them, after the model of Khattak and Mikaitis.

One instruction adds a block of exact products to the float32 accumulator. It aligns them all to the
largest exponent among them, truncates each, adds exactly, and truncates the sum to float32.
Subnormal float32 results and overflow are not modelled.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.verdicts import formats


class Unit(NamedTuple):
    block: int  # The products in one addition. TF32 has half as many.
    kept_bits: int  # The bits kept below the largest exponent.
    dtypes: tuple[str, ...]  # float32 operands are truncated to TF32.


GPUS = {
    "V100": Unit(4, 23, ("float16",)),
    "A100": Unit(8, 24, formats.DTYPES),
    "H100": Unit(16, 25, formats.DTYPES),
}
_CHUNK = 1024  # The terms whose products are held at once.
_EXPONENT_BITS = np.int64(0x7FF << 52)
_FLOAT32_BITS = np.int64(-1 << 29)  # The bits of a float64 that a float32 keeps.
_LEAST_POWER = 2.0**-133


def _power(values: np.ndarray) -> np.ndarray:
    """Returns 2 to the exponent of each float64, or 0 for a zero."""
    return (values.view(np.int64) & _EXPONENT_BITS).view(np.float64)


def _blocks(operand: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values of a (terms, n) operand and their `_power`, as (blocks, block, n)."""
    least_normal = float(ml_dtypes.finfo(operand.dtype).smallest_normal)
    if operand.dtype == np.float32:
        operand = formats.truncated_to_tf32(operand)
    values = np.pad(operand.astype(np.float64, order="C"), [(0, -len(operand) % block), (0, 0)])
    values = values.reshape(-1, block, values.shape[-1])
    # Subnormals are not normalised: they count with the least normal exponent.
    return values, np.maximum(_power(values), least_normal) * (values != 0)


def multiply(gpu: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `a @ b` in float32."""
    unit = GPUS[gpu]
    block = unit.block // 2 if a.dtype == np.float32 else unit.block
    total = np.zeros((len(a), b.shape[1]))
    bits = total.view(np.int64)
    for start in range(0, len(b), _CHUNK):
        terms = slice(start, start + _CHUNK)
        a_values, a_powers = _blocks(a.T[terms], block)
        b_values, b_powers = _blocks(b[terms], block)
        products = a_values[..., None] * b_values[..., None, :]
        # A product's exponent is the sum of its operands', so it may be one below its true one.
        powers = (a_powers[..., None] * b_powers[..., None, :]).max(axis=1, initial=_LEAST_POWER)
        for addends, power in zip(products, powers, strict=True):
            step = np.maximum(power, _power(total)) * 2.0**-unit.kept_bits
            steps = np.trunc(total / step) + np.trunc(addends / step).sum(axis=0)
            np.multiply(steps, step, out=total)
            bits &= _FLOAT32_BITS
    return total.astype(np.float32)
