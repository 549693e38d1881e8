"""The oracle's transposed convolution."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.ops.quantized.array import Quantized
from jaxconv.oracle.convolution import Convolution, Index, Rows
from jaxconv.oracle.rounding import round_to
from jaxconv.spec import checks, conv_arguments
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.spec.layout import Layout
from jaxconv.spec.numerics import uses_tensor_cores


class TransposedConvolution(Convolution):
    """One call of `conv_transpose`. A tap that misses a row adds no term, not even a zero."""

    @staticmethod
    def _weights_last(w: np.ndarray, groups: int) -> np.ndarray:
        return _exchange_channels(Convolution._weights_last(w, groups), groups)

    @staticmethod
    def _joined(spec: ConvSpec, frames: int) -> ConvSpec:
        return spec.joined()

    def _weights_first(self, w: np.ndarray) -> np.ndarray:
        return super()._weights_first(_exchange_channels(w, self.spec.geometry.groups))

    def reads(self) -> Iterator[tuple[tuple[int, ...], Rows, Index]]:
        (batch, *outputs), axes = self.positions.T, self.spec.geometry.axes
        taps = itertools.product(*map(range, self.w.shape[:-2]))
        for tap, shifts in itertools.product(taps, itertools.product(*map(_wraps, axes))):
            lands, where = np.ones(len(batch), bool), []
            for output, shift, offset, axis, size in zip(
                outputs, shifts, tap, axes, self.x.shape[1:-1], strict=True
            ):
                place = output + shift + axis.low
                source, rest = np.divmod(place - offset * axis.dilation, axis.stride)
                lands &= (rest == 0) & (source >= 0) & (source < size)
                where.append(source)
            yield tap, lands, tuple(index[lands] for index in (batch, *where))

    def _portable_operand_gradients(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns dx as an ordinary convolution of the cotangent, and dw as its weight gradient."""
        numerics, groups = self.spec.numerics, self.spec.geometry.groups
        x, w = map(round_to, (self.x, self.w), numerics.operands)
        wide = dataclasses.replace(numerics.for_tangents(), operands=None)
        if uses_tensor_cores(numerics):  # The cotangent is the adjoint's x, and x its cotangent.
            (x_format, w_format), narrow = numerics.operands, wide.cotangents
            wide = dataclasses.replace(wide, operands=(narrow, w_format))
        adjoint = Convolution(
            self.spec.adjoint().replace(numerics=wide, layout=Layout.CHANNELS_LAST),
            round_to(self.scattered(rows), wide.accumulator),
            _exchange_channels(w, groups),
            np.indices(x.shape[:-1]).reshape(x.ndim - 1, -1).T,
        )
        rows = x.reshape(-1, x.shape[-1])
        if uses_tensor_cores(numerics):
            formats = dataclasses.replace(wide, operands=(narrow, x_format))
            dw = adjoint._tensor_core_dw(adjoint._by_group(rows), formats)
        else:
            _, dw = adjoint._portable_operand_gradients(rows)
        return adjoint.rounded_sums.reshape(x.shape), _exchange_channels(dw, groups)


def _wraps(axis: Axis) -> list[int]:
    """Returns the distances from an output to each untrimmed one that may be added to it."""
    if axis.mode == "zeros":
        return [0]
    reach = max(axis.low, axis.high) // axis.size + 1
    return [turns * axis.size for turns in range(-reach, reach + 1)]


def convolution_of(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None,
    positions: ArrayLike | None,
    op: conv_arguments.OpName,
    **options: Any,
) -> Convolution:
    """Returns the oracle for a call of the function that `op` names."""
    if options.get("return_prenorm"):
        raise ValueError(
            "return_prenorm=True asks for two results, and the oracle gives one; for the second, "
            "leave out norm and activation."
        )
    is_transposed = checks.choice("op", op, conv_arguments.BUILDERS).endswith("transpose")
    kind = TransposedConvolution if is_transposed else Convolution
    return kind.build(x, w, bias, positions, op, **options)


def _exchange_channels(w: np.ndarray, groups: int) -> np.ndarray:
    """Returns (*K, A/groups, B) weights as (*K, B/groups, A)."""
    return np.concatenate([part.swapaxes(-1, -2) for part in np.split(w, groups, -1)], axis=-1)
