"""`pack_weights`: transposing and rounding weights once, for many calls."""

import dataclasses
from typing import Literal

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.numerics import arithmetic, rounding
from jaxconv.ops import arrays
from jaxconv.ops.rules import mapped
from jaxconv.spec import checks, formats
from jaxconv.spec.layout import LAYOUTS, Layout, LayoutName

_convert = mapped.straight_through(rounding.convert)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeights:
    """A pytree that `conv` takes as w, in either layout. `values` is (*K, Cin/groups, Cout)."""

    values: jax.Array


jax.export.register_pytree_node_serialization(
    PackedWeights,
    serialized_name="jaxconv.PackedWeights",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def pack_weights(
    w: ArrayLike,
    *,
    layout: LayoutName | Literal["ggml_packed"] = "channels_last",
    dtype: DTypeLike | None = None,
) -> PackedWeights:
    """Returns weights in the order that every implementation reads, so no call transposes them.

    Results have the same bits as with the plain weights, and gradients flow through packing.

    Args:
      w: The weights.
      layout: The order that w is in: "channels_last" for (*K, Cin/groups, Cout), "channels_first"
        for (Cout, Cin/groups, *K), or "ggml_packed" for (Cout, *K, Cin/groups).
      dtype: A type to round the weights to, to nearest. By default they keep theirs.
    """
    checks.choice("layout", layout, (*LAYOUTS, "ggml_packed"))
    if isinstance(w, PackedWeights):
        raise TypeError("w is already packed; pass it to conv as it is.")
    values = arrays.as_array("w", w)
    formats.array_dtype("w", values, formats.OPERAND_DTYPES)
    if values.ndim < 3:
        raise ValueError(
            f"w has shape {values.shape}; pass two axes of channels, and at least one of taps."
        )
    if dtype is not None:
        if values.dtype.name not in formats.FLOAT_DTYPES:
            raise ValueError(
                f"dtype={dtype!r} rounds floats, but w is {values.dtype}; leave it out."
            )
        dtype = formats.dtype_name("dtype", dtype)
        arrays.require_x64_for(dtype=dtype)
        values = _convert(values, dtype=dtype)
    ggml = (*range(1, values.ndim), 0)
    axes = ggml if layout == "ggml_packed" else Layout(layout).weight_axes(values.ndim)
    if values.dtype != "bfloat16" or layout == "channels_last":
        return PackedWeights(values.transpose(axes))
    wide = arithmetic.convert(values, "float32")  # See xla/storage.py.
    return PackedWeights(arithmetic.convert(wide.transpose(axes), "bfloat16"))
