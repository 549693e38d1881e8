"""`pack_weights`: transposing and rounding weights once, for many calls."""

import dataclasses
from typing import Literal

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.numerics import arithmetic, rounding
from jaxconv.ops import arrays
from jaxconv.ops.quantized import arguments, array
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.round_to import round_to
from jaxconv.ops.rules import mapped
from jaxconv.spec import checks, formats
from jaxconv.spec.layout import LAYOUTS, Layout, LayoutName
from jaxconv.spec.quantization import scales

_convert = mapped.straight_through(rounding.convert)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeights:
    """A pytree that `conv` takes as w, in either layout. `values` is (*K, Cin/groups, Cout)."""

    values: jax.Array | Quantized


jax.export.register_pytree_node_serialization(
    PackedWeights,
    serialized_name="jaxconv.PackedWeights",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def pack_weights(
    w: ArrayLike | Quantized,
    *,
    layout: LayoutName | Literal["ggml_packed"] = "channels_last",
    dtype: DTypeLike | None = None,
) -> PackedWeights:
    """Returns weights in the order that every implementation reads, so no call transposes them.

    Results have the same bits as with the plain weights, and gradients flow through packing.

    Args:
      w: The weights, which may be a `Quantized`.
      layout: The order that w is in: "channels_last" for (*K, Cin/groups, Cout), "channels_first"
        for (Cout, Cin/groups, *K), or "ggml_packed" for (Cout, *K, Cin/groups).
      dtype: A type to round the weights to, to nearest. By default they keep theirs.
    """
    checks.choice("layout", layout, (*LAYOUTS, "ggml_packed"))
    if isinstance(w, PackedWeights):
        raise TypeError("w is already packed; pass it to conv as it is.")
    given = arguments.accept_either(arrays.as_operand)("w", w)
    if given.ndim < 3:
        raise ValueError(
            f"w has shape {given.shape}; pass two axes of channels, and at least one of taps."
        )
    ggml = (*range(1, given.ndim), 0)
    axes = ggml if layout == "ggml_packed" else Layout(layout).weight_axes(len(ggml))
    if isinstance(given, Quantized):
        if dtype is not None:
            raise ValueError(f"dtype={dtype!r} rounds floats, but w is a Quantized; leave it out.")
        return PackedWeights(_transposed(given, axes))
    values = given
    formats.array_dtype("w", values, formats.OPERAND_DTYPES)
    if dtype is not None:
        if values.dtype.name not in formats.FLOAT_DTYPES:
            raise ValueError(
                f"dtype={dtype!r} rounds floats, but w is {values.dtype}; leave it out."
            )
        dtype = formats.dtype_name("dtype", dtype)
        arrays.require_x64_for(dtype=dtype)
        if dtype in formats.READ_AS:
            values = round_to(arrays.stored(values, formats.widened(values.dtype.name)), dtype)
        values = _convert(values, dtype=formats.read_as(dtype))
    if values.dtype != "bfloat16" or layout == "channels_last":
        return PackedWeights(values.transpose(axes))
    wide = arithmetic.convert(values, "float32")  # See xla/storage.py.
    return PackedWeights(arithmetic.convert(wide.transpose(axes), "bfloat16"))


def _transposed(w: Quantized, axes: tuple[int, ...]) -> Quantized:
    def move(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(scales.with_rank(leaf.shape, w.ndim)).transpose(axes)

    return array.changed(jax.tree.map(move, w), jax.tree.map(move, array.carrier_of(w)))
