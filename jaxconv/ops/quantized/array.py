"""`Quantized`: narrow values with their scales and zero points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxconv.numerics import bits, quantization
from jaxconv.ops import arrays, primitive
from jaxconv.ops.quantized import carriers
from jaxconv.ops.rules import mapped, transposition
from jaxconv.spec import checks, formats
from jaxconv.spec.formats import Shaped
from jaxconv.spec.quantization import scales
from jaxconv.spec.quantization.recipes import VALUE_FORMATS

LEAVES = ("values", "scale", "zero_point", "tensor_scale")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A pytree that stands for `(values - zero_point) * scale * tensor_scale`.

    `quantize` makes one. The convolutions and `contract` take one for either operand.

    Attributes:
      values: An array of fp8, fp6, fp4, int8, uint8, int4 or uint4.
      scale: Floats that broadcast to the values, or that have one entry for each block along some
        axes. None means 1, and lets the sums of integers stay in int32.
      zero_point: Integers that the values' type can hold, shaped likewise. None means 0.
      tensor_scale: One more float for the whole array, as NVFP4 has.
      block_size: The values in a block. It may be left out if that divides the axis.
    """

    values: Any
    scale: Any = None
    zero_point: Any = None
    tensor_scale: Any = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        if hasattr(self.values, "shape"):  # Or it is a tree of axes or shardings.
            object.__setattr__(self, "block_size", _check(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.values.shape)

    def dequantize(self, dtype: DTypeLike = "float32") -> jax.Array:
        """Returns the real values. Each product is rounded to float32, or float64 if that is asked.

        If it came from `quantize`, the gradient goes straight through to that function's x.
        """
        name = formats.dtype_name("dtype", dtype, formats.FLOAT_DTYPES)
        arrays.require_x64_for(dtype=name)
        return dequantized(*apart(accepted("q", self)), dtype=name)


def _unchecked(block_size: int | None, leaves: Any, carrier: jax.Array | None = None) -> Quantized:
    result = object.__new__(Quantized)
    vars(result).update(zip(LEAVES, leaves, strict=True), block_size=block_size, _carrier=carrier)
    return result


jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(jax.tree_util.GetAttrKey(n), getattr(q, n)) for n in LEAVES], q.block_size),
    _unchecked,
    lambda q: ((q.values, q.scale, q.zero_point, q.tensor_scale), q.block_size),
)
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxconv.Quantized",
    serialize_auxdata=lambda block_size: str(block_size or 0).encode(),
    deserialize_auxdata=lambda text: int(text) or None,
)


def _type_of(value: Any) -> Shaped:
    return value if hasattr(value, "dtype") else np.asarray(value)


def _check(q: Quantized) -> int | None:
    """Checks the types and shapes, and returns the size of the blocks."""
    dtype = str(_type_of(q.values).dtype)
    if dtype not in VALUE_FORMATS:
        raise TypeError(
            f"values has dtype {dtype}; pass one of {', '.join(VALUE_FORMATS)}, or make the "
            "Quantized with jaxconv.quantize."
        )
    block_size = checks.optional_integer("block_size", q.block_size, least=1)
    for name in LEAVES[1:]:
        if (leaf := getattr(q, name)) is None:
            continue
        own = _type_of(leaf)
        if name == "zero_point":
            check_zero_point(leaf, dtype)
        elif own.dtype.kind not in "iuf" and str(own.dtype) not in formats.FORMATS:
            raise TypeError(f"{name}={leaf!r:.60}; pass real numbers.")
        elif hasattr(leaf, "dtype") and own.dtype == np.uint8:
            raise TypeError(
                f"{name} has dtype uint8; pass floats, or if these are the bits of MX scales, "
                f"{name}.view('float8_e8m0fnu')."
            )
        if name == "tensor_scale" and any(size != 1 for size in own.shape):
            raise ValueError(f"tensor_scale has shape {own.shape}; pass one number.")
        block_size = scales.block_size_of(name, own.shape, q.shape, block_size)
    return block_size


def check_zero_point(zero_point: Any, format: str) -> None:
    if format not in formats.INTEGER_FORMATS:
        raise ValueError(f"zero_point is for integers, and the values are {format}; leave it out.")
    least, most = formats.INTEGER_FORMATS[format]
    if not formats.is_integer(dtype := str(_type_of(zero_point).dtype)):
        raise TypeError(f"zero_point has dtype {dtype}; pass integers from {least} to {most}.")
    if isinstance(zero_point, jax.core.Tracer | jax.ShapeDtypeStruct):
        if formats.INTEGER_FORMATS.get(dtype, (least, most))[1] > most:
            raise TypeError(f"zero_point has dtype {dtype}; convert it to the values', {format}.")
        return
    points = np.asarray(zero_point).astype(np.int64)
    if (outside := points[(points < least) | (points > most)]).size:
        raise ValueError(
            f"zero_point has {outside[0]}, which {format} cannot hold; pass {least} to {most}."
        )


def accepted(
    name: str, q: Quantized, accept: Callable[[str, Any], Any] = arrays.as_readable
) -> Quantized:
    """Returns a checked copy, with each leaf passed through `accept`."""
    try:
        block_size = _check(q)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In {name}, {error}") from None
    given = ((f"{name}.{leaf}", getattr(q, leaf)) for leaf in LEAVES)
    leaves = [None if each is None else accept(place, each) for place, each in given]
    return _unchecked(block_size, leaves, carrier_of(q))


def changed(q: Quantized, carrier: jax.Array | None = None, **leaves: Any) -> Quantized:
    """Returns a copy with other leaves, and with this carrier of its tangent."""
    return _unchecked(q.block_size, [leaves.get(n, getattr(q, n)) for n in LEAVES], carrier)


def carrier_of(q: Quantized) -> jax.Array | None:
    return getattr(q, "_carrier", None)


def with_carrier(q: Quantized, carrier: jax.Array) -> Quantized:
    """Returns a copy whose real values have the carrier's tangent, if that can have one."""
    if not isinstance(carrier, jax.core.Tracer):
        return q
    return changed(q, carrier, scale=carriers.guarded(q.scale, carrier))


_without_gradient = mapped.transposable(lax.stop_gradient)


def apart(q: Quantized) -> tuple[Quantized, jax.Array | None]:
    """Returns a plain pytree, and any carrier. With a carrier, the leaves are constants."""
    carrier = carrier_of(q)
    return q if carrier is None else _without_gradient(q), carrier


def zero_points(q: Quantized) -> jax.Array | None:
    """Returns any zero points, in the type that the values are read as, so that they broadcast."""
    if q.zero_point is None:
        return None
    points = q.zero_point.astype(formats.read_as(q.values.dtype.name))
    return quantization.expanded(points, q.shape, q.block_size)


def real_values(q: Quantized, carrier: jax.Array | None, wide: str) -> jax.Array:
    """Returns the dequantised values, in float32 or float64."""
    q = bits.unfolded(q)
    real = quantization.widened(quantization.centred(q.values, zero_points(q)), wide)
    for scale in (q.scale, q.tensor_scale):
        if scale is not None:
            factor = quantization.expanded(quantization.widened(scale, wide), q.shape, q.block_size)
            real = quantization.product(real, factor)
    return real if carrier is None else carriers.with_tangent_of(real, carrier)


def check_linear(q: Quantized, carrier: bool | None, **_: object) -> None:
    """Raises unless the real values are linear in the leaves, or the carrier, that are True."""
    if carrier:
        return
    if q.values or q.zero_point:
        reason = "it has no straight-through gradient, as after jit, yet the input sets its values"
        transposition.refuse("This Quantized", reason)
    linear = [name for name in LEAVES if getattr(q, name)]
    transposition.check_factors("This Quantized", linear, {n: n for n in ("scale", "tensor_scale")})


@functools.partial(mapped.transposable, check_linear=check_linear)
@primitive.with_standard_promotion
def dequantized(q: Quantized, carrier: jax.Array | None, *, dtype: str) -> jax.Array:
    return jnp.asarray(arrays.stored(real_values(q, carrier, formats.widened(dtype)), dtype))
