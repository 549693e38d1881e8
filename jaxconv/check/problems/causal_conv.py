"""A problem for `causal_conv`: one stream, fed in chunks."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

import jaxconv
from jaxconv.check.problems.base import Arrays, Keywords, PerAxis
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.spec import checks
from jaxconv.xla import storage


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalProblem(ConvProblem):
    """Its spec is that of the whole stream as one chunk."""

    CHECKS: ClassVar = (*(check for check in ConvProblem.CHECKS if check != "im2col"), "whole")
    OP: ClassVar = "causal_conv"

    chunks: list[int] | None = None
    history_length: int | None = None
    padding: PerAxis[str | PerAxis[int]] = "same"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunks is None:
            return
        spec, time = self.spec(), self.spec().geometry.axes[0]
        if not isinstance(self.chunks, list):
            raise TypeError(f"chunks={self.chunks!r}; pass a list of lengths.")
        lengths = [checks.integer("chunks", length, least=1) for length in self.chunks]
        if sum(lengths) != time.size or any(length % time.stride for length in lengths):
            raise ValueError(
                f"chunks={self.chunks!r} does not cut the stream; pass multiples of the stride, "
                f"{time.stride}, that add up to its size, {time.size}."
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
    def options(self) -> Keywords:
        return super().options | {"history_length": self.history_length}

    def _call(self, arguments: Keywords) -> Any:
        chunks = arguments.pop("chunks", self.chunks)
        if chunks is None:
            return jaxconv.causal_conv(**arguments)[0]
        spec, history, parts = self.spec(), None, []
        axis, stride = spec.time_axis, spec.geometry.axes[0].stride

        def cut(name: str, start: int, stop: int) -> jax.Array:
            step = stride if name == "residual" else 1
            copy = functools.partial(
                lax.slice_in_dim, start_index=start // step, limit_index=stop // step, axis=axis
            )
            return storage.rearranged(copy, jnp.asarray(arguments[name]))

        def join(*arrays: jax.Array) -> jax.Array:
            return storage.rearranged(lambda *each: jnp.concatenate(each, axis), *arrays)

        for ends in itertools.pairwise(itertools.accumulate(chunks, initial=0)):
            chunk: Arrays = {
                name: cut(name, *ends) for name in ("x", "residual") if name in arguments
            }
            part, history = jaxconv.causal_conv(**arguments | chunk, history=history)
            parts.append(part)
        return jax.tree.map(join, *parts)
