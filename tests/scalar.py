"""A reference in fractions, one number at a time. It shares nothing with jaxconv or its oracle."""

import collections
import itertools
import math
from fractions import Fraction

import numpy as np


def nearest(value, dtype):
    """The closest value of `dtype` to a fraction, found among the neighbours of a first guess."""
    dtype = np.dtype(dtype)
    codes, size = f"uint{8 * dtype.itemsize}", abs(value)

    def decode(code):
        return float(np.array(code, codes).view(dtype))

    def exactly(code):  # The code after the largest value stands for one more step.
        if math.isfinite(decode(code)):
            return Fraction(decode(code))
        return 2 * exactly(code - 1) - exactly(code - 2)

    with np.errstate(all="ignore"):
        guess = int(np.array(float(min(size, Fraction(1.7e308)))).astype(dtype).view(codes))
        around = range(max(guess - 1, 0), guess + 1 + math.isfinite(decode(guess)))
        best = min(around, key=lambda code: (abs(exactly(code) - size), code % 2))
        return -decode(best) if value < 0 else decode(best)


def multiply(a, b, dtype):
    if a == 0 or b == 0 or not (math.isfinite(a) and math.isfinite(b)):
        return a * b
    return nearest(Fraction(a) * Fraction(b), dtype)


def add(a, b, dtype):
    if a == -b or not (math.isfinite(a) and math.isfinite(b)):
        return a + b
    return nearest(Fraction(a) + Fraction(b), dtype)


def store(values, dtype):
    """Floats as an array, each rounded once."""
    rounded = [
        nearest(Fraction(value), dtype) if math.isfinite(value) and value else value
        for value in np.ravel(values).tolist()
    ]
    array = np.reshape(rounded, np.shape(values)).astype(dtype)
    array[np.isnan(array)] = np.nan  # One NaN, whatever its sign was.
    return array


def total(pairs, accumulate, dtype):
    """The sum of the products of pairs of floats."""
    if accumulate == "sequential":
        result = 0.0
        for a, b in pairs:
            result = add(result, multiply(a, b, dtype), dtype)
        return result
    if special := [a * b for a, b in pairs if not (math.isfinite(a) and math.isfinite(b))]:
        return sum(special)
    return nearest(sum(Fraction(a) * Fraction(b) for a, b in pairs), dtype)


def conv1d(x, w, g, accumulate, accumulator, *, stride, low, high):
    """Channels-last y, dx and dw, with zero padding, as float64 arrays of the rounded sums."""
    (items, length, inputs), (taps, _, outputs) = x.shape, w.shape
    steps = (low + length + high - taps) // stride + 1
    x, w, g = (array.astype(float) for array in (x, w, g))
    terms = {name: collections.defaultdict(list) for name in ("y", "x", "w")}
    # Channels before taps gives y and dx their order; items before steps gives dw its own.
    for c, o, k, n, t in itertools.product(*map(range, (inputs, outputs, taps, items, steps))):
        place = t * stride + k - low
        value = float(x[n, place, c]) if 0 <= place < length else 0.0
        terms["y"][n, t, o].append((value, float(w[k, c, o])))
        terms["x"][n, place, c].append((float(g[n, t, o]), float(w[k, c, o])))
        terms["w"][k, c, o].append((value, float(g[n, t, o])))
    return {
        name: np.reshape(
            [total(terms[name][i], accumulate, dtype) for i in np.ndindex(shape)], shape
        )
        for name, shape, dtype in (
            ("y", (items, steps, outputs), accumulator),
            ("x", x.shape, "float32"),
            ("w", w.shape, "float32"),
        )
    }
