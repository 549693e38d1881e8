"""The magnitudes that bound the error of Winograd's method.

Along one axis, output i of a tile is the sum over points p of A[i, p] (G w)[p] (B x)[p]. Multiplied
out, its terms are A[i, p] G[p, j] B[p, k] w[j] x[k], for every tap j and every input k of the tile.
Most of them cancel, but their rounding errors do not. So the error is that of a sum whose terms
have the magnitudes gain[i, j, k - i] |w[j]| |x[k]|, which is a convolution with nine taps.

Tiles start at a call's first output. A gradient's or a stream's may start anywhere, so there the
gain is the largest of any i.
"""

import dataclasses
import functools
import itertools

import numpy as np

from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.rounding import round_to
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import mode_of

# The finite points of F(2, 3), of the usual F(4, 3), and of the F(4, 3) in jaxconv's kernels.
POINT_SETS = ((0, 1, -1), (0, 1, -1, 2, -2), (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2))
# The three transforms along an axis, with their rounded coefficients, round a term this often.
ROUNDINGS_PER_AXIS = 16
_TAPS, _TILE = 3, 4
_REACH = _TILE - 1  # How far a tile's inputs may lie from an output's own.


def _evaluation(points: tuple[float, ...], terms: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the points, and at infinity."""
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


def transforms(points: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns A, G and B. Scaling a point's rows against each other would not change the bound."""
    size = len(points) + 1
    interpolation = np.linalg.inv(_evaluation(points, size))
    return _evaluation(points, size + 1 - _TAPS).T, _evaluation(points, _TAPS), interpolation.T


@functools.cache
def _gains(power: int) -> np.ndarray:
    """Returns the most that tap j of w is multiplied by, as (i, j, tap of the wider kernel)."""
    gains = np.zeros((_TILE, _TAPS, _TAPS + 2 * _REACH))
    for points in POINT_SETS:
        terms = np.einsum("ip,pj,pk->ijk", *(np.abs(m) ** power for m in transforms(points)))
        for output, gain in enumerate(gains):
            i = output % len(terms)
            covered = gain[:, _REACH - i :][:, : terms.shape[-1]]
            np.maximum(covered, terms[i], out=covered)
    return gains


def _gains_anywhere(power: int) -> np.ndarray:
    """Returns the largest gains of any i, and for taps that run in either direction."""
    return np.maximum(_gains(power), _gains(power)[:, ::-1, ::-1]).max(axis=0)


def axis_counts(spec: ConvSpec) -> range:
    """Returns each number of last axes that a correct result may have transformed, but zero."""
    if not mode_of(spec.numerics).allows_winograd or spec.numerics.has_one_sum:
        return range(0)
    suitable = itertools.takewhile(
        lambda axis: (axis.kernel, axis.stride, axis.dilation) == (_TAPS, 1, 1),
        spec.geometry.axes[::-1][:2],
    )
    return range(1, len(list(suitable)) + 1)


def roundings(terms: int, count: int, *, sums_taps: bool) -> int:
    """Returns how often a term is rounded: in the sum at its point, and in the transforms."""
    return (terms // _TAPS**count if sums_taps else terms) + ROUNDINGS_PER_AXIS * count


def _along_last_taps(matrix: np.ndarray, w: np.ndarray, count: int) -> np.ndarray:
    for axis in range(w.ndim - 2 - count, w.ndim - 2):
        w = np.moveaxis(np.tensordot(matrix, w, (1, axis)), 0, axis)
    return w


def _widened(call: Convolution, count: int, w: np.ndarray) -> Convolution:
    spec, axes = call.spec, call.spec.geometry.axes
    wider = (
        dataclasses.replace(a, kernel=_TAPS + 2 * _REACH, low=a.low + _REACH, high=a.high + _REACH)
        for a in axes[-count:]
    )
    spec = spec.replace(geometry=spec.geometry.replace(axes=(*axes[:-count], *wider)))
    spec = spec.with_numerics(operands=(spec.numerics.operands[0], None))
    return dataclasses.replace(call, spec=spec, w=w)


def _absolute_weights(call: Convolution) -> np.ndarray:
    return np.abs(round_to(call.w, call.spec.numerics.operands[1]))


def magnitudes(call: Convolution, count: int, power: int = 1) -> np.ndarray:
    """Returns each output's sum of abs(term)**power, if the last `count` axes are transformed."""
    w, groups = _absolute_weights(call) ** power, call.spec.geometry.groups
    gains = _gains(power)[:, ::-1, ::-1] if call.spec.is_transposed else _gains(power)
    by_axis = [gains[outputs % _TILE] for outputs in call.positions.T[-count:]]
    if call.is_stream and count == call.spec.geometry.rank:
        by_axis[0] = np.broadcast_to(_gains_anywhere(power), by_axis[0].shape)
    shape = (*w.shape[: -2 - count], *[gains.shape[-1]] * count, 1, 1)
    inputs = np.zeros((*w.shape[:-2], len(call.positions), call.x.shape[-1]))
    for wide_tap, rows, _, window in _widened(call, count, np.empty(shape)).windows():
        for tap in itertools.product(range(_TAPS), repeat=count):
            picks = zip(by_axis, tap, wide_tap[-count:], strict=True)
            gain = np.prod([each[rows, j, k] for each, j, k in picks], axis=0)
            inputs[wide_tap[:-count] + tap][rows] += gain[:, None] * np.abs(window) ** power
    pairs = zip(np.split(inputs, groups, axis=-1), np.split(w, groups, axis=-1), strict=True)
    return np.hstack([(x @ weights).sum(axis=tuple(range(w.ndim - 2))) for x, weights in pairs])


def gradient_magnitudes(
    call: Convolution, rows: np.ndarray, count: int, power: int = 1
) -> dict[str, np.ndarray]:
    """As `magnitudes`, for the gradients of x and w, from rows of the cotangent's magnitude."""
    gains = _gains_anywhere(power)
    w = _along_last_taps(gains.T, _absolute_weights(call) ** power, count) ** (1 / power)
    wide = _widened(call, count, w).adjoint(rows**power, lambda each: np.abs(each) ** power)
    if call.spec.weight_layout.value == "channels_last":
        return {"x": wide["x"], "w": _along_last_taps(gains, wide["w"], count)}
    dw = _along_last_taps(gains, np.moveaxis(wide["w"], (0, 1), (-2, -1)), count)
    return {"x": wide["x"], "w": np.moveaxis(dw, (-2, -1), (0, 1))}
