"""The transforms of Winograd's F(4, 3), which makes 4 outputs of a 3-tap filter with 6 products.

    outputs = OUTPUT @ ((FILTER @ taps) * (INPUT @ inputs))

Along two axes, 16 outputs take 36 products in place of 144. The weight gradient is the same
trilinear form, so it uses the transposes of OUTPUT and FILTER.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from jaxconv.cpu.codegen.ir import Function, Int, Value
from jaxconv.cpu.codegen.views import View

OUTPUTS, TAPS, POINTS = 4, 3, 6

type Matrix = Sequence[Sequence[Fraction]]

# These have a smaller error than the usual 0, ±1 and ±2. The sixth point is infinity.
_FINITE = tuple(map(Fraction, ("0", "5/8", "-5/8", "3/2", "-3/2")))


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """Returns the coefficients of a monic polynomial, from the constant term."""
    coefficients = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *coefficients], [*coefficients, Fraction(0)]
        coefficients = [a - root * b for a, b in zip(raised, kept, strict=True)]
    return coefficients + [Fraction(0)] * (POINTS - len(coefficients))


def _others(point: Fraction) -> list[Fraction]:
    return [each for each in _FINITE if each != point]


def _at_infinity(terms: int) -> list[Fraction]:
    return [Fraction(power == terms - 1) for power in range(terms)]


def transposed(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


INPUT = [*(_with_roots(_others(point)) for point in _FINITE), _with_roots(_FINITE)]
FILTER = [
    *([p**n / math.prod(p - q for q in _others(p)) for n in range(TAPS)] for p in _FINITE),
    _at_infinity(TAPS),
]
OUTPUT = transposed([*([p**n for n in range(OUTPUTS)] for p in _FINITE), _at_infinity(OUTPUTS)])


def _combination(weights: Sequence[Fraction], values: Sequence[Value]) -> Value:
    terms = [
        (float(weight), value) for weight, value in zip(weights, values, strict=True) if weight
    ]
    (scale, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = first if scale == 1 else first * scale
    for weight, value in rest:
        total = value.intrinsic("fma", weight, total)
    return total


def transform(
    f: Function, matrix: Matrix, target: View, source: View, counts: Sequence[Int], lanes: int
) -> None:
    """Applies a matrix along each of the views' axes that follow those with `counts`.

    The last count is of floats, which are neighbours in both views, and is a multiple of `lanes`.
    """
    rank = len(source.strides) - len(counts)
    for index in f.grid(counts[:-1]):
        for lane in f.range(counts[-1], step=lanes):
            tile, result = source.at(*index, lane), target.at(*index, lane)
            inputs = itertools.product(range(len(matrix[0])), repeat=rank)
            values = {at: tile.at(*at).load(1, lanes) for at in inputs}
            for _ in range(rank):  # Each pass transforms the first axis, and makes it the last.
                rests = dict.fromkeys(at[1:] for at in values)
                values = {
                    (*rest, i): _combination(row, [values[j, *rest] for j in range(len(row))])
                    for rest in rests
                    for i, row in enumerate(matrix)
                }
            for at, value in values.items():
                result.at(*at).store(value)
