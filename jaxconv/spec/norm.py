"""RMS and group normalisation: the public `Norm`, and the specs of a norm and of its call."""

import dataclasses
import json
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxconv.spec import checks, formats
from jaxconv.spec.accumulate.modes import AccumulateName
from jaxconv.spec.activation import Activation, parse_activation
from jaxconv.spec.layout import Layout, parse_layout
from jaxconv.spec.numerics import Numerics, check_numerics, names_formats, sets_roundings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm to fuse into a convolution: a pytree of gamma, with `rms_norm`'s options."""

    gamma: jax.Array | formats.Shaped
    eps: float = dataclasses.field(default=1e-8, metadata={"static": True})
    clamp: bool = dataclasses.field(default=False, metadata={"static": True})


jax.export.register_pytree_node_serialization(
    Norm,
    serialized_name="jaxconv.Norm",
    serialize_auxdata=lambda fields: json.dumps([float(fields[0]), fields[1]]).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """A checked norm.

    Attributes:
      channels: How many there are, without any that a kernel pads them with.
      groups: None for an RMS norm. A group norm also subtracts the mean.
      axes: The axes of x that each group spans, beside the channels'.
    """

    channels: int
    gamma_dtype: str
    eps: float
    clamp: bool
    groups: int | None = None
    axes: tuple[int, ...] = ()
    beta_dtype: str | None = None

    def grouped(
        self, shape: Sequence[int], channel_axes: tuple[int, ...]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns a shape with its channels split into any groups, and the axes of one group."""
        if self.groups is None:
            return tuple(shape), channel_axes
        (place,) = channel_axes
        split = *shape[:place], self.groups, self.channels // self.groups, *shape[place + 1 :]
        return split, (*(axis + (axis > place) for axis in self.axes), place + 1)

    @property
    def floor(self) -> float:
        """The term added to the mean square, or with `clamp` its lower limit."""
        return self.eps * self.eps / self.channels if self.clamp else self.eps


def _vector_dtype(name: str, vector: formats.Shaped, channels: int) -> str:
    if tuple(vector.shape) != (channels,):
        raise ValueError(
            f"{name} has shape {vector.shape}; pass shape {(channels,)}, one value for each "
            "channel that is normalised."
        )
    return formats.array_dtype(name, vector)


def build_norm_spec(
    gamma: formats.Shaped, eps: object, clamp: object, channels: int, other_dtype: str
) -> NormSpec:
    gamma_dtype = _vector_dtype("gamma", gamma, channels)
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"eps={eps!r:.60} is not a plain number; pass a Python float.")
    if not checks.is_finite(eps) or eps < 0:
        raise ValueError(f"eps={eps!r:.60} is out of range; pass a finite number of at least 0.")
    spec = NormSpec(channels, gamma_dtype, float(eps), checks.boolean("clamp", clamp))
    limits = np.finfo(formats.promote("float32", gamma_dtype, other_dtype))
    least, most = float(limits.tiny), float(limits.max)
    if eps and not least <= spec.floor <= most:
        if spec.clamp:
            least, most = (math.sqrt(each) * math.sqrt(channels) for each in (least, most))
        raise ValueError(
            f"eps={eps!r} would be lost in {limits.dtype}, which the norm computes in; pass 0, or "
            f"a number from {1.1 * least:.1e} to {most / 1.1:.1e}."
        )
    return spec


@dataclasses.dataclass(frozen=True)
class NormCallSpec:
    """Static description of a call of `rms_norm` or `group_norm`."""

    out_shape: tuple[int, ...]
    layout: Layout
    x_dtype: str
    norm: NormSpec
    activation: Activation | None
    out_dtype: str
    accumulate: AccumulateName = "fast"
    has_own_numerics: bool = False

    @property
    def function(self) -> str:
        return "rms_norm" if self.norm.groups is None else "group_norm"

    @property
    def operand_names(self) -> tuple[str, ...]:
        return ("x", "gamma", "beta") if self.norm.beta_dtype else ("x", "gamma")

    @property
    def operand_kinds(self) -> str:
        """A letter for each operand, as `sharding.signature.of_norm` takes them."""
        return "xgg"[: len(self.operand_names)]

    @property
    def is_fast_rms(self) -> bool:
        """Whether it is the kind that has named implementations, and its own split."""
        return self.norm.groups is None and not self.numerics.is_portable

    @property
    def place_for_items(self) -> int:
        """Where x can gain an axis for `vmap`'s items, and keep its channels in their place."""
        return 2 if self.layout is Layout.CHANNELS_FIRST else 0

    def with_items(self, count: int) -> "NormCallSpec":
        place, shape = self.place_for_items, self.out_shape
        axes = tuple(axis + (axis >= place) for axis in self.norm.axes)
        norm = dataclasses.replace(self.norm, axes=axes)
        return dataclasses.replace(
            self, out_shape=(*shape[:place], count, *shape[place:]), norm=norm
        )

    @property
    def channel_axis(self) -> int:
        return self.layout.data_axes(len(self.out_shape))[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.out_shape) // self.norm.channels

    @property
    def epilogue_dtype(self) -> str:
        """The type that the norm and activation are computed in."""
        vectors = filter(None, (self.norm.gamma_dtype, self.norm.beta_dtype))
        return formats.promote("float32", self.x_dtype, *vectors)

    @property
    def numerics(self) -> Numerics:
        return Numerics(None, self.accumulate, self.epilogue_dtype, out_dtype=self.out_dtype)

    @property
    def is_bitwise(self) -> bool:
        """Whether the output has the same bits on every backend, for any data."""
        is_fixed = not self.activation or self.activation.is_bitwise(True, self.epilogue_dtype)
        return self.numerics.is_portable and is_fixed


def _channels(x: formats.Shaped, layout: object) -> int:
    is_first = parse_layout(layout) is Layout.CHANNELS_FIRST
    axis, wanted = (1, "(N, C, ...)") if is_first else (-1, "(..., C)")
    if len(x.shape) <= max(axis, 0) or x.shape[axis] == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, with no channels to normalise; with layout={layout!r}, "
            f"pass {wanted}."
        )
    return x.shape[axis]


def _out_dtype(x_dtype: str, out_dtype: object, numerics: Numerics) -> str:
    if names_formats(dataclasses.replace(numerics, out_dtype=None)):
        plain = vars(Numerics(None, numerics.accumulate, out_dtype=numerics.out_dtype))
        name, value = next((k, v) for k, v in vars(numerics).items() if v != plain[k])
        raise ValueError(
            f"numerics has {name}={value!r}, which a norm does not apply; pass only accumulate and "
            "out_dtype, and give the result to round_to for any other rounding."
        )
    given = {
        formats.dtype_name("out_dtype", a) for a in (out_dtype, numerics.out_dtype) if a is not None
    }
    if len(given) > 1:
        raise ValueError(
            f"out_dtype={out_dtype!r}, but numerics has {numerics.out_dtype!r}; leave one out."
        )
    return given.pop() if given else "float32" if x_dtype in formats.FP8_DTYPES else x_dtype


def build_rms_norm_spec(
    x: formats.Shaped,
    gamma: formats.Shaped,
    *,
    eps: object = 1e-8,
    clamp: object = False,
    activation: object = None,
    layout: object = "channels_last",
    out_dtype: object = None,
    numerics: object = Numerics(),
) -> NormCallSpec:
    channels, x_dtype = _channels(x, layout), formats.array_dtype("x", x)
    checked = check_numerics(numerics)
    return NormCallSpec(
        tuple(x.shape),
        parse_layout(layout),
        x_dtype,
        build_norm_spec(gamma, eps, clamp, channels, x_dtype),
        parse_activation(activation),
        _out_dtype(x_dtype, out_dtype, checked),
        "exact" if checked.is_portable else "fast",
        sets_roundings(checked),
    )


def _group_axes(axes: object, spec: NormCallSpec) -> tuple[int, ...]:
    ndim = len(spec.out_shape)
    others = [axis for axis in range(ndim) if axis != spec.channel_axis]
    if axes is None:
        return tuple(others[1:])
    listed = axes if isinstance(axes, list | tuple) else [axes]
    given = [checks.integer("axes", each, least=-ndim) for each in listed]
    found = {axis + ndim * (axis < 0) for axis in given}
    if len(found) != len(given) or not found <= {*others}:
        raise ValueError(
            f"axes={axes!r}, and x has shape {spec.out_shape}; pass some of {others}, once each. "
            "The channels' axis is always included."
        )
    return tuple(sorted(found))


def build_group_norm_spec(
    x: Any,
    gamma: formats.Shaped | None,
    beta: formats.Shaped | None = None,
    *,
    groups: object,
    eps: object = 1e-5,
    activation: object = None,
    layout: object = "channels_last",
    axes: object = None,
    numerics: object = Numerics(),
) -> NormCallSpec:
    channels = _channels(x, layout)
    gamma = jax.ShapeDtypeStruct((channels,), "float32") if gamma is None else gamma
    spec = build_rms_norm_spec(
        x, gamma, eps=eps, activation=activation, layout=layout, numerics=numerics
    )
    if channels % (count := checks.integer("groups", groups, least=1)):
        raise ValueError(
            f"groups={groups} does not divide x's {channels} channels (x has shape "
            f"{spec.out_shape}, with layout={layout!r}); pass a divisor."
        )
    beta_dtype = None if beta is None else _vector_dtype("beta", beta, channels)
    changes: dict[str, Any] = {"groups": count, "axes": _group_axes(axes, spec)}
    norm = dataclasses.replace(spec.norm, beta_dtype=beta_dtype, **changes)
    return dataclasses.replace(spec, norm=norm)
