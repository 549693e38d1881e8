"""Right ways to sum products in float32, as CPU and GPU kernels do.

Each takes float32 matrices a (M, K) and b (K, N) and a bias (N,), and returns `a @ b + bias`.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.verdicts import tensor_cores

_CHUNK = 1024  # The terms whose products are held at once.
_FLOAT32_BITS = np.int64(-1 << 29)  # The bits of a float64 that a float32 keeps.


def _products(a: np.ndarray, b: np.ndarray, dtype: type = np.float32) -> Iterator[np.ndarray]:
    """Yields the products in chunks of shape (terms, M, N). In float64 they are exact."""
    for start in range(0, len(b), _CHUNK):
        terms = slice(start, start + _CHUNK)
        yield np.multiply(a.T[terms, :, None], b[terms, None, :], dtype=dtype, order="C")


def _add_in_order(total: np.ndarray, addends: np.ndarray) -> np.ndarray:
    return np.add.accumulate(np.concatenate([total[None], addends]))[-1]


def _add_in_pairs(addends: np.ndarray) -> np.ndarray:
    while len(addends) > 1:
        even = len(addends) // 2 * 2
        addends = np.concatenate([addends[:even:2] + addends[1:even:2], addends[even:]])
    return addends[0]


def _in_groups(products: np.ndarray, size: int) -> np.ndarray:
    """Returns (groups, size, M, N). Zeros fill the last group."""
    padded = np.pad(products, [(0, -len(products) % size), (0, 0), (0, 0)])
    return padded.reshape(-1, size, *products.shape[1:])


def _zeros(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.zeros((len(a), b.shape[1]), np.float32)


def from_bias(a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Adds one rounded product after another to an accumulator that starts as the bias."""
    return functools.reduce(_add_in_order, _products(a, b), _zeros(a, b) + bias)


def sequential(a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Adds one rounded product after another, and then the bias."""
    return from_bias(a, b, np.zeros_like(bias)) + bias


def pairwise(a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Adds in a binary tree."""
    return _add_in_pairs(np.stack([_add_in_pairs(chunk) for chunk in _products(a, b)])) + bias


def blocked(a: np.ndarray, b: np.ndarray, bias: np.ndarray, block: int = 64) -> np.ndarray:
    """Sums each block of terms from zero, and adds the blocks in order."""
    total = _zeros(a, b)
    for chunk in _products(a, b):
        blocks = functools.reduce(np.add, _in_groups(chunk, block).swapaxes(0, 1))
        total = _add_in_order(total, blocks)
    return total + bias


def simd_lanes(a: np.ndarray, b: np.ndarray, bias: np.ndarray, lanes: int = 16) -> np.ndarray:
    """Deals the terms out to the lanes of a vector, and adds the lanes in a tree at the end."""
    totals = np.stack([_zeros(a, b)] * lanes)
    for chunk in _products(a, b):
        totals = _add_in_order(totals, _in_groups(chunk, lanes))
    return _add_in_pairs(totals) + bias


def truncating(a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Adds one exact product after another, and rounds toward zero each time."""
    total = _zeros(a, b).astype(np.float64)
    bits = total.view(np.int64)
    for chunk in _products(a, b, np.float64):
        for product in chunk:
            total += product
            bits &= _FLOAT32_BITS
    return total.astype(np.float32) + bias


SUMS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "sequential": sequential,
    "pairwise": pairwise,
    "blocked": blocked,
    "SIMD lanes": simd_lanes,
    "from the bias": from_bias,
    "truncating": truncating,
}


def multiply(method: str, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """Returns `a @ b + bias` in float32, by one of `SUMS` or of `tensor_cores.GPUS`."""
    bias = np.zeros(b.shape[1], np.float32) if bias is None else bias.astype(np.float32)
    if method in tensor_cores.GPUS:
        return tensor_cores.multiply(method, a, b) + bias
    return SUMS[method](a.astype(np.float32), b.astype(np.float32), bias)
