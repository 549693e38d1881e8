"""`Subject`: one call, with the output that some kernel gave for it."""

import abc
import dataclasses
import functools
import math
from typing import Any, Self

import jax
import numpy as np

import jaxconv
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics
from jaxconv.testing import bounds, data, rounding
from jaxconv.testing.contraction import Contraction
from jaxconv.testing.convolution import Problem
from jaxconv.verify import orders

# The oracle's Python integers beat the compiler up to this many products.
_FEW_PRODUCTS = 2**18
_PATCH_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True)
class Subject(abc.ABC):
    """The output is seen as rows of `columns` elements, and `picks` are the numbers of some rows.

    Attributes:
      arrays, options: The arguments of the call, with the two operands first.
      memory: The axis order that the kernel was given each array in, if it has a name.
    """

    arrays: dict[str, np.ndarray]
    options: dict[str, Any]
    output: np.ndarray
    memory: dict[str, str] = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def _problem(self, picks: np.ndarray) -> Any:
        """The oracle's form of the call."""

    @property
    @abc.abstractmethod
    def columns(self) -> int: ...

    @property
    @abc.abstractmethod
    def terms(self) -> int: ...

    @property
    @abc.abstractmethod
    def axis_names(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def indices(self, picks: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each axis of the output, the coordinate of each element of these rows."""

    @abc.abstractmethod
    def sample(self, count: int) -> np.ndarray:
        """About this many rows, spread over the output."""

    @abc.abstractmethod
    def bound(self, picks: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def products(self, picks: np.ndarray) -> np.ndarray:
        """The terms of each sum, as (row, column, channel, tap)."""

    @abc.abstractmethod
    def _compiled_result(self, picks: np.ndarray) -> np.ndarray: ...

    @functools.cached_property
    def spec(self) -> Any:
        return self._problem(np.zeros(0, int)).spec

    @property
    def numerics(self) -> Numerics:
        return self.spec.numerics

    @property
    def rows(self) -> int:
        return self.output.size // self.columns

    def changed(self, output: np.ndarray | None = None, **changes: Any) -> Self:
        """With some arrays, options or fields of the numerics changed. None removes an array."""
        fields = {key: changes.pop(key) for key in vars(self.numerics) if key in changes}
        arrays = {name: changes.pop(name, array) for name, array in self.arrays.items()}
        numerics = dataclasses.replace(self.numerics, **fields)
        return dataclasses.replace(
            self,
            arrays={name: array for name, array in arrays.items() if array is not None},
            options=self.options | changes | {"numerics": numerics},
            output=self.output if output is None else output,
        )

    def actual(self, picks: np.ndarray) -> np.ndarray:
        return np.atleast_1d(self.output)[self.indices(picks)]

    def predicted(self, picks: np.ndarray) -> np.ndarray:
        """The oracle's result, which in fast mode is quick but sums in float64."""
        return self._problem(picks).result()

    def finished(self, sums: np.ndarray, picks: np.ndarray) -> np.ndarray:
        """Steps 5 to 8."""
        return self._problem(picks).result(sums)

    def expected(self, picks: np.ndarray) -> np.ndarray:
        """The result from exact sums, or from sequential ones if those are asked for."""
        accumulator, subject = self.numerics.accumulator, self
        if accumulator not in formats.FORMATS:  # Integers are exact, and complex sums cannot be.
            return self.predicted(picks)
        if not self.numerics.is_portable:
            subject = self.changed(accumulate="exact")
        if len(picks) * self.columns * self.terms <= _FEW_PRODUCTS:
            return subject.predicted(picks)
        dtypes = {
            self.numerics.out_dtype,
            accumulator,
            *(a.dtype.name for a in self.arrays.values()),
        }
        with jax.enable_x64("float64" in dtypes):
            return subject._compiled_result(picks)


class ConvSubject(Subject):
    """A row is one position of one batch item, and its columns are the channels."""

    def _problem(self, picks: np.ndarray) -> Problem:
        positions = np.stack(np.unravel_index(picks, self._extents), axis=-1)
        arrays: Any = {"bias": None} | self.arrays
        return Problem.build(**arrays, positions=positions, **self.options)

    @property
    def _channel_axis(self) -> int:
        return 1 if self.options.get("layout") == "channels_first" else self.output.ndim - 1

    @property
    def orders(self) -> dict[str, str]:
        """Those of `arrays` and `output`."""
        return orders.of_layout(self.spec.layout, self.spec.geometry.rank)

    @property
    def _extents(self) -> tuple[int, ...]:
        return tuple(np.delete(self.output.shape, self._channel_axis).tolist())

    @property
    def columns(self) -> int:
        return self.output.shape[self._channel_axis]

    @property
    def terms(self) -> int:
        return self.spec.geometry.terms

    @property
    def axis_names(self) -> tuple[str, ...]:
        rank = self.spec.geometry.rank
        spatial = ("position",) if rank == 1 else ("frame", "row", "column")[-rank:]
        return self.spec.layout.stored(("batch item", *spatial, "channel"))

    def indices(self, picks: np.ndarray) -> tuple[np.ndarray, ...]:
        coordinates = (*np.unravel_index(picks[:, None], self._extents), np.arange(self.columns))
        return self.spec.layout.stored(np.broadcast_arrays(*coordinates))

    def sample(self, count: int) -> np.ndarray:
        positions = data.sample_positions(self._extents, count, data.stream(0))
        return np.ravel_multi_index(tuple(positions.T), self._extents)

    def _in_parts(self, picks: np.ndarray) -> np.ndarray:
        """Parts of one size, whose patches fit in memory. The last wraps round to the start."""
        patch = self.terms * self.spec.geometry.groups
        parts = min(-(-len(picks) * patch // _PATCH_ELEMENTS), len(picks))
        return np.resize(picks, (parts, -(-len(picks) // parts)))

    def bound(self, picks: np.ndarray) -> np.ndarray:
        parts = [bounds.forward_bound(self._problem(part)) for part in self._in_parts(picks)]
        return np.concatenate(parts)[: len(picks)]

    def products(self, picks: np.ndarray) -> np.ndarray:
        return self._problem(picks).products()

    def reads_padding(self, picks: np.ndarray) -> np.ndarray:
        reads = np.zeros(len(picks), bool)
        outputs = np.unravel_index(picks, self._extents)[1:]
        for output, axis in zip(outputs, self.spec.geometry.axes, strict=True):
            first = output * axis.stride - axis.low
            reads |= (first < 0) | (first + axis.span > axis.size)
        return reads

    def _compiled_result(self, picks: np.ndarray) -> np.ndarray:
        """Each row's window becomes a batch item with one output."""
        numerics, parts = self.numerics, []
        wide = formats.widened(numerics.accumulator)
        # Step 1 is already done to the windows.
        bare = dataclasses.replace(numerics.unrounded(wide), operands=(None, numerics.operands[1]))
        dtype = formats.widened(self.spec.operand_formats[0])
        for part in self._in_parts(picks):
            problem = self._problem(part)
            windows = np.stack([window.astype(dtype) for *_, window in problem.windows()], axis=1)
            windows = windows.reshape(len(part), *problem.w.shape[:-2], -1)
            sums = jaxconv.conv(windows, problem.w, groups=self.spec.geometry.groups, numerics=bare)
            parts.append(problem.result(rounding.widen(sums).reshape(len(part), -1)))
        return np.concatenate(parts)[: len(picks)]


class ContractionSubject(Subject):
    """A row is one element."""

    def _problem(self, picks: np.ndarray) -> Contraction:
        arguments: Any = self.arrays | self.options
        return dataclasses.replace(Contraction.build(**arguments), picks=picks[:, None])

    @property
    def columns(self) -> int:
        return 1

    @property
    def terms(self) -> int:
        return self.spec.sum.terms

    @property
    def axis_names(self) -> tuple[str, ...]:
        labels = self.spec.sum.y if self.spec.every is None else ()
        return tuple(f"{label} value" for label in labels) or ("element",)

    def indices(self, picks: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.unravel_index(picks[:, None], self.output.shape or (1,))

    def sample(self, count: int) -> np.ndarray:
        step = max(self.rows // max(count, 1), 1)
        while math.gcd(step, self.rows) > 1:  # So that it visits every column of a matrix.
            step -= 1
        return np.arange(0, self.rows, step)

    def bound(self, picks: np.ndarray) -> np.ndarray:
        return bounds.contraction_bound(self._problem(picks))

    def products(self, picks: np.ndarray) -> np.ndarray:
        return self._problem(picks).products()[:, None, :, None]

    def _compiled_result(self, picks: np.ndarray) -> np.ndarray:
        step = max(int(np.gcd.reduce(picks)), 1)
        every = step * (self.spec.every or 1)
        options = self.options | {"every": every if every > 1 else None, "workspace_limit": None}
        arguments: Any = self.arrays | options
        result = np.asarray(jaxconv.contract(**arguments))
        return result.ravel()[picks[:, None] // step]
