"""The magnitudes that bound the error of Winograd's method.

Along one axis, output i of a tile is the sum over points p of A[i, p] (G w)[p] (B x)[p]. Multiplied
out, its terms are A[i, p] G[p, j] B[p, k] w[j] x[k], for every tap j and every input k of the tile.
Most of them cancel, but their rounding errors do not. So the error is that of a sum whose terms
have the magnitudes gain[j, k - i] |w[j]| |x[k]|. Taking the largest gain over i frees the bound from
where tiles start, and makes it a convolution of |x| with a kernel of nine taps.
"""

import dataclasses
import functools
import itertools

import numpy as np

from jaxconv.spec.conv import ConvSpec
from jaxconv.testing.convolution import Problem
from jaxconv.testing.rounding import round_to

# The finite points of F(2, 3), of the usual F(4, 3), and of the F(4, 3) in jaxconv's kernels.
POINT_SETS = ((0, 1, -1), (0, 1, -1, 2, -2), (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2))
# The three transforms along an axis, with their rounded coefficients, round a term this often.
ROUNDINGS_PER_AXIS = 16
_TAPS = 3
_REACH = 3  # How far a tile's inputs may lie from an output's own.


def _evaluation(points: tuple[float, ...], terms: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the points, and at infinity."""
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


def transforms(points: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns A, G and B. Scaling a point's rows against each other would not change the bound."""
    size = len(points) + 1
    interpolation = np.linalg.inv(_evaluation(points, size))
    return _evaluation(points, size + 1 - _TAPS).T, _evaluation(points, _TAPS), interpolation.T


@functools.cache
def _gains() -> np.ndarray:
    """Returns the most that tap j of w is multiplied by, at each tap of the wider kernel."""
    gains = np.zeros((_TAPS, _TAPS + 2 * _REACH))
    for points in POINT_SETS:
        for i, terms in enumerate(np.einsum("ip,pj,pk->ijk", *map(np.abs, transforms(points)))):
            covered = gains[:, _REACH - i :][:, : terms.shape[1]]
            np.maximum(covered, terms, out=covered)
    # A gradient runs through the taps backwards.
    return np.maximum(gains, gains[::-1, ::-1])


def axis_counts(spec: ConvSpec) -> range:
    """Returns each number of last axes that a correct result may have transformed, but zero."""
    if spec.numerics.accumulate != "winograd" or spec.numerics.has_one_sum:
        return range(0)
    suitable = itertools.takewhile(
        lambda axis: (axis.kernel, axis.stride, axis.dilation) == (_TAPS, 1, 1),
        spec.geometry.axes[::-1][:2],
    )
    return range(1, len(list(suitable)) + 1)


def _along_last_taps(matrix: np.ndarray, w: np.ndarray, count: int) -> np.ndarray:
    for axis in range(w.ndim - 2 - count, w.ndim - 2):
        w = np.moveaxis(np.tensordot(matrix, w, (1, axis)), 0, axis)
    return w


def _widened(problem: Problem, count: int) -> Problem:
    spec, axes = problem.spec, problem.spec.geometry.axes
    wider = (
        dataclasses.replace(a, kernel=_TAPS + 2 * _REACH, low=a.low + _REACH, high=a.high + _REACH)
        for a in axes[-count:]
    )
    x_format, w_format = spec.numerics.operands
    spec = spec.replace(geometry=spec.geometry.replace(axes=(*axes[:-count], *wider)))
    w = _along_last_taps(_gains().T, np.abs(round_to(problem.w, w_format)), count)
    return dataclasses.replace(problem, spec=spec.with_numerics(operands=(x_format, None)), w=w)


def magnitudes(problem: Problem, count: int) -> np.ndarray:
    """Returns each output's sum of absolute terms, if the last `count` axes are transformed."""
    return _widened(problem, count).sums(np.abs)


def gradient_magnitudes(problem: Problem, rows: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """As `magnitudes`, for the gradients of x and w, from rows of the cotangent's magnitude."""
    wide = _widened(problem, count).adjoint(rows, np.abs)
    if problem.spec.weight_layout.value == "channels_last":
        return {"x": wide["x"], "w": _along_last_taps(_gains(), wide["w"], count)}
    dw = _along_last_taps(_gains(), np.moveaxis(wide["w"], (0, 1), (-2, -1)), count)
    return {"x": wide["x"], "w": np.moveaxis(dw, (-2, -1), (0, 1))}
