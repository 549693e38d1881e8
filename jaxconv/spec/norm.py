"""RMS normalisation over channels: the public `Norm`, and the specs that are built from it."""

import dataclasses
import json
import math
import numbers

import jax
import numpy as np

from jaxconv.spec import checks, formats
from jaxconv.spec.activation import Activation, parse_activation
from jaxconv.spec.layout import Layout, parse_layout
from jaxconv.spec.numerics import Numerics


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
    """A checked norm. `channels` is the divisor of the mean, and excludes padded channels."""

    channels: int
    gamma_dtype: str
    eps: float
    clamp: bool

    @property
    def floor(self) -> float:
        """The term added to the mean square, or with `clamp` its lower limit."""
        return self.eps * self.eps / self.channels if self.clamp else self.eps


def build_norm_spec(
    gamma: formats.Shaped, eps: object, clamp: object, channels: int, other_dtype: str
) -> NormSpec:
    if tuple(gamma.shape) != (channels,):
        raise ValueError(
            f"gamma has shape {gamma.shape}; pass shape {(channels,)}, one value for each "
            "channel that is normalised."
        )
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"eps={eps!r:.60} is not a plain number; pass a Python float.")
    if not checks.is_finite(eps) or eps < 0:
        raise ValueError(f"eps={eps!r:.60} is out of range; pass a finite number of at least 0.")
    gamma_dtype = formats.array_dtype("gamma", gamma)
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
class RmsNormSpec:
    """Static description of a call of `rms_norm`."""

    out_shape: tuple[int, ...]
    layout: Layout
    x_dtype: str
    norm: NormSpec
    activation: Activation | None
    out_dtype: str

    @property
    def channel_axis(self) -> int:
        return self.layout.data_axes(len(self.out_shape))[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.out_shape) // self.norm.channels

    @property
    def epilogue_dtype(self) -> str:
        """The type that the norm and activation are computed in."""
        return formats.promote("float32", self.x_dtype, self.norm.gamma_dtype)

    @property
    def numerics(self) -> Numerics:
        return Numerics(accumulator=self.epilogue_dtype, out_dtype=self.out_dtype)

    @property
    def is_bitwise(self) -> bool:
        """Always False, because the last bits of a norm depend on the backend."""
        return False


def build_rms_norm_spec(
    x: formats.Shaped,
    gamma: formats.Shaped,
    *,
    eps: object = 1e-8,
    clamp: object = False,
    activation: object = None,
    layout: object = "channels_last",
    out_dtype: object = None,
) -> RmsNormSpec:
    parsed, shape = parse_layout(layout), tuple(x.shape)
    axis, wanted = (1, "(N, C, ...)") if parsed is Layout.CHANNELS_FIRST else (-1, "(..., C)")
    if len(shape) <= max(axis, 0) or shape[axis] == 0:
        raise ValueError(
            f"x has shape {shape}, with no channels to normalise; with layout={layout!r}, pass "
            f"{wanted}."
        )
    x_dtype = formats.array_dtype("x", x)
    default = "float32" if x_dtype in formats.FP8_DTYPES else x_dtype
    return RmsNormSpec(
        shape,
        parsed,
        x_dtype,
        build_norm_spec(gamma, eps, clamp, shape[axis], x_dtype),
        parse_activation(activation),
        default if out_dtype is None else formats.dtype_name("out_dtype", out_dtype),
    )
