"""A problem for `causal_conv`: one stream, fed in chunks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.check import user_function
from jaxconv.check.problems.base import Arrays, Keywords, PerAxis, shaped
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.spec import checks
from jaxconv.spec.conv_arguments import OpName
from jaxconv.xla import storage


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalProblem(ConvProblem):
    """Its spec is that of the whole stream as one chunk."""

    CHECKS: ClassVar = (*(check for check in ConvProblem.CHECKS if check != "im2col"), "whole")
    OP: ClassVar[OpName] = "causal_conv"
    NOUN: ClassVar = "a causal convolution"
    ARRAYS: ClassVar = (*ConvProblem.ARRAYS, "history")

    chunks: list[int] | None = None
    history_length: int | None = None
    history: bool | str = False
    padding: PerAxis[str | PerAxis[int]] = "same"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.history is not False and (unsuited := {"gradients", "batch"} & {*self.checks}):
            raise ValueError(f"checks has {min(unsuited)!r}, but there is a history; drop one.")
        if self.chunks is None:
            return
        spec = self.spec()
        if not isinstance(self.chunks, list):
            raise TypeError(f"chunks={self.chunks!r}; pass a list of lengths.")
        lengths = [checks.integer("chunks", length, least=1) for length in self.chunks]
        if sum(lengths) != self._length:
            raise ValueError(
                f"chunks={self.chunks!r} does not cut the stream; pass lengths that add up to its "
                f"size, {self._length}."
            )
        if spec.numerics.rounding == "stochastic":
            raise ValueError(
                "chunks would each count their elements afresh for rounding='stochastic'; leave "
                "out one or the other."
            )
        is_narrow = any(each.dtype != spec.epilogue_dtype for each in self.shapes().values())
        if "gradients" in self.checks and (is_narrow or spec.numerics.is_portable):
            raise ValueError(
                "checks has 'gradients', which JAX rounds for each of the chunks and then adds; "
                "use fast sums with all arrays float32 or all float64, or leave out chunks."
            )

    @property
    def _length(self) -> int:
        return self.spec().geometry.x_shape[1]

    def _outputs_of(self, inputs: int) -> int:
        """Returns how many outputs the stream has given after this many inputs."""
        return dataclasses.replace(self.spec().geometry.axes[0], size=inputs).out

    @property
    def options(self) -> Keywords:
        return super().options | {"history_length": self.history_length}

    def shapes(self) -> Arrays:
        shapes = super().shapes()
        if self.history is False:
            return shapes
        if self.history is not True and self.history != shapes["x"].dtype.name:
            raise ValueError(f"history={self.history!r}; pass true, for one of x's type.")
        shape = self._spec_of(shapes).history_shape
        return shapes | {"history": shaped("dtype", shape, shapes["x"].dtype)}

    @functools.cached_property
    def layout_orders(self) -> dict[str, str]:
        usual = super().layout_orders
        return usual | {"history": usual["x"]}

    def gradient_names(self) -> list[str]:
        return super().gradient_names() if self.history is False else []

    def _chunks_of(
        self, arrays: Arrays, chunks: list[int], cut: Callable[..., Any]
    ) -> list[Arrays]:
        """Returns each chunk's x and residual. `cut` takes an array, a start and a stop."""
        steps: dict[str, Callable[[int], int]] = {"x": int, "residual": self._outputs_of}
        if self.spec().time_axis in self.spec().residual_broadcasts:
            del steps["residual"]
        return [
            {n: cut(arrays[n], s(start), s(stop)) for n, s in steps.items() if n in arrays}
            for start, stop in itertools.pairwise(itertools.accumulate(chunks, initial=0))
        ]

    def _call(self, arguments: Keywords) -> Any:
        chunks = arguments.pop("chunks", self.chunks)
        if chunks is None:
            return super()._call(arguments)[0]
        axis, history, parts = self.spec().time_axis, arguments.pop("history", None), []

        def cut(array: jax.Array, start: int, stop: int) -> jax.Array:
            copy = functools.partial(
                lax.slice_in_dim, start_index=start, limit_index=stop, axis=axis
            )
            return storage.rearranged(copy, jnp.asarray(array))

        def join(*arrays: jax.Array) -> jax.Array:
            return storage.rearranged(lambda *each: jnp.concatenate(each, axis), *arrays)

        for chunk in self._chunks_of(arguments, chunks, cut):
            part, history = super()._call(arguments | chunk | {"history": history})
            parts.append(part)
        return jax.tree.map(join, *parts)

    def _call_user(self, name: str, changes: Keywords, arrays: Arrays) -> Any:
        """Feeds chunks to a function that takes `history`, and the whole stream to any other."""
        if not user_function.is_streaming(name):
            return super()._call_user(name, changes, arrays)
        axis, parts, state = self.spec().time_axis, [], dict[str, object]()
        lengths = self.chunks or [self._length]
        for chunk in self._chunks_of(
            arrays, lengths, lambda a, *ends: a.take(np.arange(*ends), axis)
        ):
            operands, keywords = self.user_arguments(arrays | chunk)
            keywords = {"history": None} | keywords | changes
            result = user_function.call(name, operands.values(), keywords, as_they_are=state)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"{name} takes a history, so it must return (y, history).")
            parts.append(self.from_memory("y", np.asarray(user_function.as_array(name, result[0]))))
            state = {"history": result[1]}
        return np.concatenate(parts, axis)
