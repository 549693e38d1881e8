"""The history of a stream whose chunks are `Quantized`. It keeps their values and their scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import quantization
from jaxconv.ops.quantized import array
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec import formats
from jaxconv.spec.quantization import scales

# Copies frames from a chunk and its history, which may be None, and pads with zeros.
type Move = Callable[[jax.Array, Any], jax.Array]


def keeps_values(x: object) -> bool:
    """Returns whether a chunk's frames share any scales. If not, a stream dequantises it."""
    if not isinstance(x, Quantized):
        return True
    leaves = (each for each in (x.scale, x.zero_point) if each is not None)
    shapes = (scales.with_rank(np.shape(each), x.ndim) for each in leaves)
    return x.block_size is None and all(size == 1 for shape in shapes for size in shape[1:])


def check_history(x: object, history: object) -> None:
    if history is None or not (isinstance(x, Quantized) or isinstance(history, Quantized)):
        return
    own, wanted = map(_form, (history, x))
    if own != wanted:
        raise TypeError(
            f"history is {own}, and x is {wanted}; give every chunk of a stream one form, and pass "
            "the history that the last call returned."
        )


def _form(chunk: object) -> str:
    if not isinstance(chunk, Quantized):
        return "an array"
    present = (name for name in array.LEAVES if getattr(chunk, name) is not None)
    return f"a Quantized of {chunk.values.dtype} {', '.join(present)}"


def _shares_scales(x: Quantized, history: Quantized) -> jax.Array:
    pairs = zip(jax.tree.leaves(x)[1:], jax.tree.leaves(history)[1:], strict=True)
    same = [(quantization.widened(a) == quantization.widened(b)).all() for a, b in pairs]
    return jnp.array(same, bool).all()


def with_checked_scales(x: Quantized, history: Quantized | None) -> Quantized:
    """Returns x. If the history has other scales it raises, or when traced makes x's NaN."""
    if history is None:
        return x
    is_same = _shares_scales(x, history)
    if not isinstance(is_same, jax.core.Tracer):
        if not is_same:
            raise ValueError(
                "x and history have different scales or zero points; quantize every chunk with the "
                "same, or pass x.dequantize()."
            )
        return x
    if x.scale is None:
        return x
    scale = jnp.where(is_same, quantization.widened(x.scale), np.float32(np.nan))
    return array.changed(x, array.carrier_of(x), scale=scale)


def moved(move: Move, x: Quantized, history: Quantized | None) -> Quantized:
    """Returns `move`'s result for quantised frames. Its padding is the real value zero."""
    dtype = x.values.dtype.name
    readable = formats.read_as(dtype)

    def centred(q: Quantized | None) -> jax.Array | None:
        """Returns values less the zero point. They may wrap around, as they will wrap back."""
        if q is None:
            return None
        values = quantization.widened(q.values, readable)
        return values if x.zero_point is None else values - x.zero_point.astype(readable)

    values = move(centred(x), centred(history))  # type: ignore[arg-type]
    values = values if x.zero_point is None else values + x.zero_point.astype(readable)
    given = [None if q is None else array.carrier_of(q) for q in (x, history)]
    carrier = None
    if any(each is not None for each in given):
        zeros = (None if q is None else jnp.zeros(q.shape, np.float32) for q in (x, history))
        carrier = move(*(z if own is None else own for own, z in zip(given, zeros, strict=True)))  # type: ignore[arg-type]
    return array.changed(x, carrier, values=quantization.widened(values, dtype))
