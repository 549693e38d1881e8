"""Computes a case with one of the NumPy sums. A convolution is a GEMM of its patches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.verdicts import formats, sums, tensor_cores
from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.outputs import Output

type Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]


def uses_tf32(case: Case) -> bool:
    return case.source in tensor_cores.GPUS and case.dtype == "float32"


def _patches(case: Case, x: np.ndarray) -> np.ndarray:
    """Returns a row for each output position, with the channels outside the taps."""
    padded = np.pad(x, [(0, 0)] * 2 + [(case.padding, case.padding)] * 2)
    window = [case.dilation * (taps - 1) + 1 for taps in case.w_shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, axis=(2, 3))
    windows = windows[:, :, :: case.stride, :: case.stride, :: case.dilation, :: case.dilation]
    return np.moveaxis(windows, 1, 3).reshape(-1, case.groups * case.terms)


def _forward(case: Case, arrays: dict[str, np.ndarray], multiply: Multiply) -> np.ndarray:
    x, w = arrays["x"], arrays["w"]
    if case.op == "matmul":
        return multiply(x, w, None)
    patches = np.split(_patches(case, x), case.groups, axis=1)
    filters = np.split(w.reshape(len(w), -1).T, case.groups, axis=1)
    biases = np.split(arrays["bias"], case.groups) if case.has_bias else [None] * case.groups
    y = np.concatenate(list(map(multiply, patches, filters, biases)), axis=1)
    batch, channels, *size = case.y_shape
    return np.moveaxis(y.reshape(batch, *size, channels), -1, 1)


def compute(case: Case, arrays: dict[str, np.ndarray]) -> Output:
    """Returns the case's output by the method that is its source."""

    def in_float64(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        if uses_tf32(case):
            a, b = formats.truncated_to_tf32(a), formats.truncated_to_tf32(b)
        product = a.astype(np.float64) @ b.astype(np.float64)
        return product if bias is None else product + bias.astype(np.float64)

    y = _forward(case, arrays, partial(sums.multiply, case.source))
    return Output(y.astype(case.out_dtype, order="C"), _forward(case, arrays, in_float64))
