"""`ConvSpec`: everything about one convolution but the values of its arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from jaxconv.spec import checks, formats
from jaxconv.spec.activation import Activation, parse_activation
from jaxconv.spec.geometry import INDEX_LIMIT, Geometry, build_axes
from jaxconv.spec.layout import Layout, inverse, parse_layout
from jaxconv.spec.numerics import Numerics, check_numerics


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """`numerics` is resolved. A dtype of None means that the array is absent."""

    geometry: Geometry
    numerics: Numerics
    x_dtype: str
    w_dtype: str
    bias_dtype: str | None = None
    residual_dtype: str | None = None
    activation: Activation | None = None
    layout: Layout = Layout.CHANNELS_LAST
    weight_layout: Layout = Layout.CHANNELS_LAST
    workspace_limit: int | None = None

    @property
    def operand_formats(self) -> tuple[str, str]:
        return self.numerics.operand_formats(self.x_dtype, self.w_dtype)

    @property
    def epilogue_dtype(self) -> str:
        """The type that steps 5 and 6 compute in."""
        if self.numerics.accumulator == "int32":
            return "int32"
        addends = filter(None, (self.bias_dtype, self.residual_dtype))
        return formats.promote("float32", self.numerics.accumulator, *addends)

    @property
    def is_bitwise(self) -> bool:
        """Whether the contract fixes every bit of the output, on any data."""
        is_smooth = self.activation is not None and self.activation.name in ("silu", "gelu")
        return self.numerics.has_one_sum and not is_smooth

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.layout.stored(self.geometry.y_shape)

    def type_of(self, name: str) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of "x", "w" or the result "y"."""
        w_shape = self.geometry.w_shape
        w_axes = inverse(self.weight_layout.weight_axes(len(w_shape)))
        return {
            "x": (self.layout.stored(self.geometry.x_shape), self.x_dtype),
            "w": (tuple(w_shape[axis] for axis in w_axes), self.w_dtype),
            "y": (self.out_shape, self.numerics.out_dtype),
        }[name]

    def replace(self, **changes: Any) -> "ConvSpec":
        return dataclasses.replace(self, **changes)

    def with_numerics(self, **changes: Any) -> "ConvSpec":
        return self.replace(numerics=dataclasses.replace(self.numerics, **changes))

    def with_batch(self, batch: int) -> "ConvSpec":
        return self.replace(geometry=self.geometry.replace(batch=batch))


def spatial_rank(name: str, array: Shaped, layout: Layout) -> int:
    rank = len(array.shape) - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            f"{name} has shape {array.shape}, but needs 3 to 5 axes, 1 to 3 of them spatial: "
            f"{layout.description}. For a single item, add a batch axis with x[None]."
        )
    return rank


def build_conv_spec(
    x: Shaped,
    w: Shaped,
    bias: Shaped | None = None,
    *,
    stride: Any = 1,
    padding: Any = "valid",
    padding_mode: Any = "zeros",
    dilation: Any = 1,
    groups: Any = 1,
    layout: Any = "channels_last",
    residual: Shaped | None = None,
    activation: Any = None,
    numerics: Any = Numerics(),
    workspace_limit: Any = None,
    packed: bool = False,
) -> ConvSpec:
    """Checks `conv`'s arguments. Packed weights are channels-last, whatever the layout."""
    data_layout = parse_layout(layout)
    weight_layout = Layout.CHANNELS_LAST if packed else data_layout
    ndim = spatial_rank("x", x, data_layout) + 2
    shapes = f"x has shape {x.shape} and w has shape {w.shape}"
    if len(w.shape) != ndim:
        raise ValueError(f"{shapes}, but they need as many axes: {data_layout.description}.")
    if 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}; it needs at least one tap and one channel.")
    batch, *sizes, in_channels = (x.shape[axis] for axis in data_layout.data_axes(ndim))
    *kernel, per_group, out_channels = (w.shape[axis] for axis in weight_layout.weight_axes(ndim))
    groups = checks.integer("groups", groups, least=1)
    if in_channels != per_group * groups:
        raise ValueError(
            f"x has {in_channels} channels, but w takes {per_group} per group with groups={groups} "
            f"({shapes}). Check the layout and groups: {data_layout.description}."
        )
    if out_channels % groups:
        raise ValueError(
            f"groups={groups} does not divide w's {out_channels} output channels; pass a common "
            "divisor of the input and output channel counts."
        )
    if batch > INDEX_LIMIT:
        raise ValueError(f"x has a batch of {batch}, too many for 32-bit indices; split it.")
    axes = build_axes(
        sizes, kernel, stride=stride, padding=padding, padding_mode=padding_mode, dilation=dilation
    )
    if workspace_limit is not None:
        workspace_limit = checks.integer("workspace_limit", workspace_limit, least=0)
    x_dtype = formats.array_dtype("x", x, (*formats.FLOAT_DTYPES, "int8"))
    is_integer = x_dtype == "int8"
    w_dtype = formats.array_dtype("w", w, ("int8",) if is_integer else formats.FLOAT_DTYPES)
    addends = formats.INTEGER_DTYPES if is_integer else formats.FLOAT_DTYPES
    parsed_activation = parse_activation(activation)
    if is_integer and activation not in (None, "relu"):
        raise ValueError(
            f"activation={activation!r} has no integer form; pass 'relu', or convert the result "
            "to a floating-point type and apply it then."
        )
    geometry = Geometry(batch, axes, in_channels, out_channels, groups)
    out_shape = data_layout.stored(geometry.y_shape)
    return ConvSpec(
        geometry,
        check_numerics(numerics).resolved(x_dtype, w_dtype),
        x_dtype,
        w_dtype,
        addend_dtype("bias", bias, (out_channels,), "one value for each output channel", addends),
        addend_dtype("residual", residual, out_shape, "the output's shape", addends),
        parsed_activation,
        data_layout,
        weight_layout,
        workspace_limit,
    )


def addend_dtype(
    name: str, array: Shaped | None, shape: tuple[int, ...], why: str, dtypes: Sequence[str]
) -> str | None:
    if array is None:
        return None
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} has shape {array.shape}; pass shape {shape}, {why}.")
    return formats.array_dtype(name, array, dtypes)
