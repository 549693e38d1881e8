"""`Model`: traces a function on two long signals, and returns its graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jaxconv.spec.geometry import KernelTooLargeError
from jaxconv.transforms import modules
from jaxconv.transforms.streams import following, moves
from jaxconv.transforms.streams.equation import (
    MIXES_TIME,
    ChunkLengthError,
    Context,
    NotStreamableError,
    Operand,
    RefusedError,
    is_from_short_trace,
)
from jaxconv.transforms.streams.graph import Kind, Reach, Signal

type Graph = tuple[list[Signal], list[Signal], Any]  # The inputs, the outputs and their pytree.

# The first that is longer than f's windows is used, as f may build NumPy arrays of that length.
_TRACED_LENGTHS = (2**12, 2**16, 2**20, 2**24)
_ADVICE = "Stream only the part of the model before or after it."
_ADVICE_ON_MIXING = "Keep it within one step, as a norm over the channels is, or leave it out of f."


@dataclasses.dataclass(frozen=True)
class Model:
    """A function, with the pytree, the types and the time axes of an example chunk."""

    f: Callable[[Any], Any]
    tree: Any
    examples: Sequence[ShapedArray]
    axes: Sequence[int]

    @property
    def lengths(self) -> list[int]:
        return [each.shape[axis] for each, axis in zip(self.examples, self.axes, strict=True)]

    def _types(self, lengths: Sequence[int]) -> list[ShapedArray]:
        return [
            each.update(shape=moves.with_entry(each.shape, axis, length))
            for each, axis, length in zip(self.examples, self.axes, lengths, strict=True)
        ]

    def graph(self, remainders: Sequence[int]) -> Graph:
        """Returns the graph for signals with these lengths left after their whole chunks."""
        try:
            return self._long_enough(remainders)
        except RefusedError as error:
            if not isinstance(error.reason, ChunkLengthError):
                advice = _ADVICE_ON_MIXING if MIXES_TIME in str(error.reason) else _ADVICE
                raise ValueError(f"{error} {advice}") from None
            multiple = self._allowed_length(error.reason.factor, remainders)
            raise ValueError(
                f"example_chunk has length {self.lengths[0]}, which gives no whole number of "
                f"outputs to {error.equation}, as {error.reason}; pass one of length {multiple}."
            ) from None
        except NotStreamableError as error:
            raise ValueError(f"stream cannot run f on chunks, because {error}.") from None

    def _allowed_length(self, factor: int, remainders: Sequence[int]) -> int:
        """Returns the first multiple of the example's length that suits the later strides too."""
        longer = dataclasses.replace(self, examples=self._types([factor * n for n in self.lengths]))
        try:
            longer._long_enough(remainders)
        except RefusedError as error:
            if isinstance(error.reason, ChunkLengthError):
                return longer._allowed_length(error.reason.factor, remainders)
        return longer.lengths[0]

    def _long_enough(self, remainders: Sequence[int]) -> Graph:
        errors = []
        for length in _TRACED_LENGTHS:
            try:
                return self._graph(max(length // min(self.lengths), 2), remainders)
            except ValueError as error:
                if not (is_from_short_trace(error) or isinstance(error, KernelTooLargeError)):
                    raise
                errors.append(error)
        raise errors[-1]

    def _trace(self, chunks: int, remainders: Sequence[int]) -> tuple[Jaxpr, Any]:
        lengths = [chunks * n + rest for n, rest in zip(self.lengths, remainders, strict=True)]

        def call(*leaves: jax.Array) -> Any:
            return modules.call_on_copies(self.f, (self.tree.unflatten(leaves),), {})[0]

        try:
            return jax.make_jaxpr(call, return_shape=True)(*self._types(lengths))
        except Exception as error:
            error.add_note(
                f"stream called f on a signal of length {lengths[0]}, which is {chunks} example "
                f"chunks and a remainder of {remainders[0]}. f must take any number of those "
                "chunks. If its lengths leave another remainder, pass that to stream."
            )
            raise

    def _graph(self, chunks: int, remainders: Sequence[int]) -> Graph:
        (shorter, results), (longer, _) = (self._trace(n, remainders) for n in (chunks, chunks + 1))
        fields = zip(shorter.in_avals, self.axes, self.lengths, remainders, strict=True)
        inputs = [
            Signal(type=own, kind=Kind.INPUT, axis=axis, rate=length, extra=rest)
            for own, axis, length, rest in fields
        ]
        context = Context(chunks, following.follow)
        outputs = []
        for result in following.follow((shorter, longer), list(map(Operand, inputs)), context):
            if not isinstance(node := result.node, Signal) or node.folds > 1:
                raise NotStreamableError(
                    f"a result of f has no axis that is time alone: its shape is {node.type.shape} "
                    f"for an input of {inputs[0].type.shape}. Return the whole signal, and take "
                    "from it or reshape it outside f"
                )
            outputs.append(moves.filled(node, Reach(low=1)))
        return inputs, outputs, jax.tree.structure(results)
