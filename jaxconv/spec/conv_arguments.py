"""Checks the arguments of the public convolutions, and builds their spec."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from jaxconv.spec import checks, formats, geometry, stream, symbolic, transposed
from jaxconv.spec.activation import parse_activation, split_per_channel
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.formats import Shaped
from jaxconv.spec.geometry import INDEX_LIMIT, Axis, Geometry
from jaxconv.spec.layout import Layout, parse_layout
from jaxconv.spec.norm import Norm, build_norm_spec
from jaxconv.spec.numerics import Numerics, check_numerics, sets_roundings

type StreamOpName = Literal["causal_conv", "causal_conv_transpose"]
type OpName = Literal["conv", "conv_transpose"] | StreamOpName


def build_conv_spec(x: Shaped, w: Shaped, bias: Shaped | None = None, **options: Any) -> ConvSpec:
    return _build_spec(Geometry, geometry.build_axes, x, w, bias, **options)


def _transposed_spec(
    build_axes: Callable[..., tuple[Axis, ...]], *arrays: Any, **options: Any
) -> ConvSpec:
    if options.get("packed"):
        raise TypeError(
            "w is packed, which is for conv and causal_conv; pass conv_transpose the plain array."
        )
    return _build_spec(transposed.TransposedGeometry, build_axes, *arrays, **options)


def build_conv_transpose_spec(
    x: Shaped, w: Shaped, bias: Shaped | None = None, **options: Any
) -> ConvSpec:
    return _transposed_spec(transposed.build_axes, x, w, bias, **options)


def build_causal_conv_spec(
    x: Shaped,
    w: Shaped,
    bias: Shaped | None = None,
    history: Shaped | None = None,
    segment_ids: Shaped | None = None,
    **options: Any,
) -> ConvSpec:
    length, layout = None, parse_layout(options.get("layout", "channels_last"))
    if history is not None:
        has_time = len(history.shape) > 2
        length = history.shape[layout.data_axes(len(history.shape))[1]] if has_time else -1
    axes = functools.partial(stream.build_axes, given_length=length)
    spec = _build_spec(Geometry, axes, x, w, bias, **options)
    if segment_ids is not None:
        stream.check_segment_ids(segment_ids, spec, history is not None)
    _check_history(history, spec, "causal_conv")
    return spec.replace(has_history=history is not None and spec.geometry.axes[0].low > 0)


def build_causal_conv_transpose_spec(
    x: Shaped, w: Shaped, bias: Shaped | None = None, history: Shaped | None = None, **options: Any
) -> ConvSpec:
    spec = _transposed_spec(stream.build_transposed_axes, x, w, bias, **options)
    _check_history(history, spec, "causal_conv_transpose")
    return spec.replace(has_history=history is not None and spec.history_length > 0)


def _check_history(history: Shaped | None, spec: ConvSpec, function: str) -> None:
    why = f"which is what {function} returns, and what initial_history makes"
    dtype = addend_dtype("history", history, spec.history_shape, why, formats.DTYPES)
    if dtype not in (None, spec.x_dtype):
        raise TypeError(
            f"history has dtype {dtype} and x has {spec.x_dtype}; give every chunk of a stream one "
            "dtype."
        )


BUILDERS: dict[str, Callable[..., ConvSpec]] = {
    "conv": build_conv_spec,
    "conv_transpose": build_conv_transpose_spec,
    "causal_conv": build_causal_conv_spec,
    "causal_conv_transpose": build_causal_conv_transpose_spec,
}
STREAM_OPS: tuple[StreamOpName, ...] = get_args(StreamOpName.__value__)


def spatial_rank(name: str, array: Shaped, layout: Layout) -> int:
    rank = len(array.shape) - 2
    if rank < 1:
        raise ValueError(
            f"{name} has shape {array.shape}, but needs a batch, channels and a spatial axis: "
            f"{layout.description}. For a single item, add a batch axis with x[None]."
        )
    return rank


def _build_geometry(
    kind: type[Geometry],
    build_axes: Callable[..., tuple[Axis, ...]],
    x: Shaped,
    w: Shaped,
    groups: int,
    layouts: tuple[Layout, Layout],
) -> Geometry:
    layout, weight_layout = layouts
    is_swapped = kind is transposed.TransposedGeometry and layout is Layout.CHANNELS_FIRST
    description = layout.description
    if is_swapped:
        description = description.replace("(Cout, Cin/groups", "(Cin, Cout/groups")
    ndim = spatial_rank("x", x, layout) + 2
    shapes = f"x has shape {x.shape} and w has shape {w.shape}"
    if len(w.shape) != ndim:
        is_unbatched = len(w.shape) == ndim + 1
        hint = " For a single item, add a batch axis with x[None]." if is_unbatched else ""
        raise ValueError(f"{shapes}, but they need as many axes: {description}.{hint}")
    if 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}; it needs at least one tap and one channel.")
    batch, *sizes, in_channels = (x.shape[axis] for axis in layout.data_axes(ndim))
    *kernel, per_group, out_channels = (w.shape[axis] for axis in weight_layout.weight_axes(ndim))
    taken, how, whole, side = per_group * groups, f"{per_group} per group", out_channels, "output"
    if is_swapped:
        taken, how, side, out_channels = whole, str(whole), "input", per_group * groups
    if in_channels != taken:
        raise ValueError(
            f"x has {in_channels} channels, but w takes {how} with groups={groups} ({shapes}). "
            f"Check the layout and groups: {description}."
        )
    if whole % groups != 0:
        raise ValueError(
            f"groups={groups} does not divide w's {whole} {side} channels; pass a common "
            "divisor of the input and output channel counts."
        )
    if symbolic.surely_above(batch, INDEX_LIMIT):
        raise ValueError(f"x has a batch of {batch}, too many for 32-bit indices; split it.")
    return kind(batch, build_axes(sizes, kernel), in_channels, out_channels, groups)


def _build_spec(
    kind: type[Geometry],
    build_axes: Callable[..., tuple[Axis, ...]],
    x: Shaped,
    w: Shaped,
    bias: Shaped | None,
    *,
    groups: object = 1,
    layout: object = "channels_last",
    residual: Shaped | None = None,
    activation: object = None,
    norm: object = None,
    return_prenorm: object = False,
    numerics: object = Numerics(),
    workspace_limit: object = None,
    packed: bool = False,
    **axis_options: object,
) -> ConvSpec:
    """Returns the checked spec. `build_axes` takes the stride, padding and other axis options."""
    data_layout = parse_layout(layout)
    layouts = data_layout, Layout.CHANNELS_LAST if packed else data_layout
    groups = checks.integer("groups", groups, least=1)
    build_axes = functools.partial(build_axes, **axis_options)
    shape = _build_geometry(kind, build_axes, x, w, groups, layouts)
    workspace_limit = checks.optional_integer("workspace_limit", workspace_limit, least=0)
    symbolic.check_no_limit(workspace_limit, *x.shape, *w.shape)
    x_dtype = formats.array_dtype("x", x, formats.OPERAND_DTYPES)
    is_integer, is_complex = formats.is_integer(x_dtype), x_dtype in formats.COMPLEX_DTYPES
    alike: Sequence[str] = (x_dtype,) if is_complex else formats.FLOAT_DTYPES
    alike = formats.BYTE_INTEGERS if is_integer else alike
    w_dtype = formats.array_dtype("w", w, alike)
    addends = (*alike, "int32") if is_integer else alike
    named, frequency = split_per_channel(activation) if norm is None else (activation, None)
    parsed_activation = parse_activation(named)
    for name, value in (("activation", activation), ("norm", norm)):
        if is_complex and value is not None:
            raise ValueError(
                f"{name}={value!r:.60} has no complex form, and x is {x_dtype}; leave it out, and "
                "apply your own to the result."
            )
    if is_integer and parsed_activation and not parsed_activation.definition.only_masks:
        raise ValueError(
            f"activation={activation!r} has no integer form; pass 'relu', or convert the result "
            "to a floating-point type and apply it then."
        )
    channels, out_shape = shape.out_channels, data_layout.stored(shape.y_shape)
    why = "one value for each output channel"
    spec = ConvSpec(
        shape,
        check_numerics(numerics).resolved(x_dtype, w_dtype),
        x_dtype,
        w_dtype,
        addend_dtype("bias", bias, (channels,), why, addends),
        None if residual is None else formats.array_dtype("residual", residual, addends),
        parsed_activation,
        *layouts,
        workspace_limit,
        has_own_numerics=sets_roundings(check_numerics(numerics)),
        residual_broadcasts=() if residual is None else _broadcast_axes(residual.shape, out_shape),
        frequency_dtype=addend_dtype("activation's alpha", frequency, (channels,), why, alike),
    )
    return _with_norm(spec, norm, checks.boolean("return_prenorm", return_prenorm))


def _broadcast_axes(shape: Sequence[int], out_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the output's axes that a residual of this shape is repeated along."""
    whole = (*[1] * (len(out_shape) - len(shape)), *shape)
    pairs = list(zip(whole, out_shape, strict=False))
    if len(shape) > len(out_shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"residual has shape {tuple(shape)}; pass shape {out_shape}, the output's shape, or "
            "one that broadcasts to it."
        )
    return tuple(axis for axis, (own, size) in enumerate(pairs) if own != size)


def _with_norm(spec: ConvSpec, norm: object, return_prenorm: bool) -> ConvSpec:
    if norm is None:
        if return_prenorm:
            raise ValueError("return_prenorm=True has norm=None; pass a norm, or leave both out.")
        return spec
    if formats.is_integer(spec.x_dtype):
        raise ValueError(
            f"norm has no integer form, and x is {spec.x_dtype}; give x and w scales with "
            "jaxconv.Quantized, or convert the result to floats and pass it to rms_norm."
        )
    if not isinstance(norm, Norm):
        raise TypeError(f"norm={norm!r:.60} is not a Norm; pass jaxconv.Norm(gamma).")
    channels = spec.geometry.out_channels
    checked = build_norm_spec(norm.gamma, norm.eps, norm.clamp, channels, spec.epilogue_dtype)
    return spec.replace(norm=checked, returns_prenorm=return_prenorm)


def addend_dtype(
    name: str, array: Shaped | None, shape: tuple[int, ...], why: str, dtypes: Sequence[str]
) -> str | None:
    if array is None:
        return None
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} has shape {array.shape}; pass shape {shape}, {why}.")
    return formats.array_dtype(name, array, dtypes)
