"""The oracle for one gradient of a call, as sums that are judged like any others."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.propagation import Bounded
from jaxconv.oracle.rounding import finish, round_to
from jaxconv.oracle.terms import Block, Terms
from jaxconv.spec.numerics import Numerics

VECTORS = ("bias", "gamma", "frequency")  # The arrays with one value for each channel.


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """Static description of an output that is not the result of one of jaxconv's calls."""

    out_shape: tuple[int, ...]
    numerics: Numerics
    is_bitwise: bool

    @property
    def epilogue_dtype(self) -> str:
        return self.numerics.accumulator


@dataclasses.dataclass(frozen=True)
class Gradient:
    """Some elements of the gradient of the array `name`.

    Attributes:
      call: The forward call, for all of its output.
      cotangent: The rows of dy.
      upstream: The rows that this gradient's sums read: dy, after any activation and norm.
      elements: Flat indices in the gradient. Results have their shape.
      count: The most terms that one sum has.
    """

    spec: OutputSpec
    call: Convolution | Contraction | NormCall
    name: str
    cotangent: np.ndarray
    upstream: Bounded
    elements: np.ndarray
    count: int

    @functools.cached_property
    def rounded_sums(self) -> np.ndarray:
        numerics = self.spec.numerics
        return round_to(round_to(self.terms().total(), numerics.accumulator), numerics.round_sum)

    def result(self, sums: np.ndarray | None = None) -> np.ndarray:
        """Returns the stored gradient, from these rounded sums or else from its own."""
        if sums is None and self.spec.is_bitwise:
            return self.call.gradients(self.cotangent)[self.name].ravel()[self.elements]
        sums = self.rounded_sums if sums is None else sums
        return finish(sums, self.spec.numerics, None, self.elements)

    @functools.cached_property
    def inherited_error(self) -> np.ndarray:
        """How far the errors of the activation's and the norm's derivatives can move each sum."""
        if not self.upstream.error.any():
            return np.zeros(self.elements.shape)
        return self._terms_of(self.upstream.error).total((np.abs, np.abs))

    def terms(self) -> Terms:
        return self._terms_of(self.upstream.value)

    def _terms_of(self, rows: np.ndarray) -> Terms:
        call, dy_format = self.call, self.call.spec.numerics.out_dtype
        if isinstance(call, Contraction):
            if self.name == "bias":
                return self._sums_of_rows(call.by_bias_element(rows)[None], self.elements)
            return call.gradient_terms(self.name, rows, self.elements)
        if self.name in VECTORS:
            return self._sums_of_rows(rows.T[None], self.elements)
        if self.name == "residual" and isinstance(call, Convolution):
            return self._sums_of_rows(call.by_residual_element(rows).T[None], self.elements)
        if isinstance(call, NormCall):
            numbers = call.as_output(np.arange(rows.size).reshape(rows.shape))
            return self._sums_of_rows(rows.reshape(1, -1, 1), numbers.ravel()[self.elements])
        x_format, w_format = call.spec.operand_formats
        groups, shape = call.spec.geometry.groups, getattr(call, self.name).shape
        row, column = np.divmod(call.channels_last_index(self.name, self.elements), shape[-1])
        used, row = np.unique(row, return_inverse=True)
        blocks = Convolution.input_blocks if self.name == "x" else _weight_blocks
        return Terms(
            functools.partial(blocks, call, rows.reshape(len(rows), groups, -1), used),
            (len(used), groups, shape[-1] // groups),
            row * shape[-1] + column,
            rows.dtype,
            (dy_format, w_format) if self.name == "x" else (x_format, dy_format),
            self.count,
            call.spec.geometry.taps if self.name == "x" and not call.spec.copies_padding else 1,
        )

    def _sums_of_rows(self, left: np.ndarray, places: np.ndarray) -> Terms:
        block = Block(np.s_[:], left, np.ones((*left.shape[1:], 1)))
        formats = (self.spec.numerics.accumulator,) * 2
        shape = 1, left.shape[1], 1
        return Terms(lambda: iter([block]), shape, places, left.dtype, formats, left.shape[-1])


def _weight_blocks(call: Convolution, dy: np.ndarray, used: np.ndarray) -> Iterator[Block]:
    """Yields the terms of these (tap, input channel) pairs of w, one for each row of dy."""
    *kernel, inputs, _ = call.w.shape
    taps, channels = np.divmod(used, inputs)
    left = np.zeros((len(used), dy.shape[1], len(dy)), dy.dtype)
    for tap, rows, where in call.reads():
        if (pairs := np.flatnonzero(taps == np.ravel_multi_index(tap, kernel))).size:
            in_each_group = channels[pairs, None] + inputs * np.arange(dy.shape[1])
            values = call.x[*where, in_each_group[..., None]]
            values = round_to(values, call.spec.numerics.operands[0])
            values[..., np.min(where, axis=0) < 0] = 0
            left[pairs[0] : pairs[-1] + 1, :, rows] += values
    yield Block(np.s_[:], left, dy.swapaxes(0, 1))
