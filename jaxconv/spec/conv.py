"""`ConvSpec` and `Operands`: the static description of a convolution, and its arrays."""

import dataclasses
from typing import Any, NamedTuple

from jaxconv.spec import formats
from jaxconv.spec.activation import Activation
from jaxconv.spec.geometry import Geometry
from jaxconv.spec.layout import Layout
from jaxconv.spec.norm import NormSpec
from jaxconv.spec.numerics import Numerics, first_rounding
from jaxconv.spec.transposed import TransposedGeometry


class Operands(NamedTuple):
    """The arrays of one call, or inside a Pallas kernel their refs. Absent ones are None."""

    x: Any
    w: Any
    bias: Any = None
    residual: Any = None
    gamma: Any = None
    history: Any = None
    frequency: Any = None  # Snake's alpha for each channel.
    key: Any = None


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """Static description of a convolution. A dtype of None means that the array is absent.

    Attributes:
      numerics: With the accumulator and the output type filled in.
      returns_prenorm: Whether it also returns the value before the norm and activation.
      has_history: Whether a stream's history comes before x on the first spatial axis. Unless the
        call is transposed, it replaces the low padding.
      reserved_bytes: The part of the workspace that passes around this call have taken.
      axis_names: If the arrays are shards, the manual mesh axes that split each spatial axis.
      has_padding: Whether zero padding is multiplied. If not, a read outside x is no term at all.
      has_own_numerics: Whether the caller set any, so that `with_numerics` leaves them.
      residual_broadcasts: The axes along which the residual has size 1, and the output more.
    """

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
    norm: NormSpec | None = None
    returns_prenorm: bool = False
    has_history: bool = False
    reserved_bytes: int = 0
    axis_names: tuple[tuple[str, ...], ...] = ()
    has_padding: bool = True
    has_own_numerics: bool = False
    residual_broadcasts: tuple[int, ...] = ()
    frequency_dtype: str | None = None

    @property
    def operand_names(self) -> tuple[str, ...]:
        """The fields of `Operands` that are present."""
        optional = (self.bias_dtype, self.residual_dtype, self.norm, self.has_history)
        flags = (
            True,
            True,
            *optional,
            self.frequency_dtype,
            self.numerics.rounding == "stochastic",
        )
        return tuple(name for name, flag in zip(Operands._fields, flags, strict=True) if flag)

    @property
    def gamma_dtype(self) -> str | None:
        return None if self.norm is None else self.norm.gamma_dtype

    @property
    def results(self) -> int:
        return 1 + self.returns_prenorm

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.geometry, TransposedGeometry)

    @property
    def copies_padding(self) -> bool:
        """Whether any padding is copied from x, and so is not zeros."""
        return any(axis.mode != "zeros" for axis in self.geometry.axes)

    @property
    def is_circular_transposed(self) -> bool:
        return self.is_transposed and self.copies_padding

    @property
    def operand_formats(self) -> tuple[str, str]:
        return self.numerics.operand_formats(self.x_dtype, self.w_dtype)

    @property
    def epilogue_dtype(self) -> str:
        """The type that the bias, residual, norm and activation are applied in."""
        if self.numerics.accumulator not in formats.FLOAT_DTYPES:
            return self.numerics.accumulator
        others = (self.bias_dtype, self.residual_dtype, self.gamma_dtype, self.frequency_dtype)
        return formats.promote("float32", self.numerics.accumulator, *filter(None, others))

    @property
    def has_bitwise_epilogue(self) -> bool:
        """Whether the same sums give the same output on every backend."""
        is_portable, activation = self.numerics.is_portable, self.activation
        is_fixed = activation is None or activation.is_bitwise(is_portable, self.epilogue_dtype)
        return is_fixed and (is_portable or self.norm is None)

    @property
    def is_bitwise(self) -> bool:
        """Whether the output has the same bits on every backend, for any data."""
        return self.numerics.has_one_sum and self.has_bitwise_epilogue

    @property
    def next_rounding(self) -> str | None:
        """The format that each sum is rounded straight to, to nearest, if there is one."""
        numerics = self.numerics
        if self.bias_dtype or self.residual_dtype or self.norm or not self.only_masks:
            return numerics.round_sum
        return first_rounding(numerics)

    @property
    def only_masks(self) -> bool:
        """Whether any activation just sets some values to zero."""
        return self.activation is None or self.activation.definition.only_masks

    @property
    def unrounded_cotangent_format(self) -> str:
        """The format that the sums' cotangent is sure to fit, before `cotangents` rounds it."""
        is_narrow = self.only_masks and not self.norm
        return self.numerics.out_dtype if is_narrow else self.epilogue_dtype

    @property
    def cotangent_format(self) -> str:
        return formats.after_rounding(self.unrounded_cotangent_format, self.numerics.cotangents)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.layout.stored(self.geometry.y_shape)

    @property
    def residual_shape(self) -> tuple[int, ...]:
        sizes = enumerate(self.out_shape)
        return tuple(1 if axis in self.residual_broadcasts else size for axis, size in sizes)

    @property
    def channel_axis(self) -> int:
        return self.layout.data_axes(self.geometry.rank + 2)[-1]

    @property
    def time_axis(self) -> int:
        """The index of x's first spatial axis, which a stream runs along."""
        return self.layout.data_axes(self.geometry.rank + 2)[1]

    @property
    def is_empty_chunk(self) -> bool:
        """Whether it is for a chunk of a stream that completes no output."""
        return self.geometry.y_shape[1] == 0

    @property
    def history_length(self) -> int:
        """The frames in the history of a stream's chunk."""
        time = self.geometry.axes[0]
        if self.is_transposed:
            return (time.span - 1) // time.stride
        return time.low if time.low >= 0 else time.low + time.stride

    @property
    def history_shape(self) -> tuple[int, ...]:
        batch, _, *others = self.geometry.x_shape
        return self.layout.stored((batch, self.history_length, *others))

    def type_of(self, name: str) -> tuple[tuple[int, ...], str]:
        """Returns the shape and dtype of "x", "w" or the result "y"."""
        is_swapped = self.is_transposed and self.weight_layout is Layout.CHANNELS_FIRST
        w_shape = (self.adjoint() if is_swapped else self).geometry.w_shape
        return {
            "x": (self.layout.stored(self.geometry.x_shape), self.x_dtype),
            "w": (self.weight_layout.stored_weights(w_shape), self.w_dtype),
            "y": (self.out_shape, self.numerics.out_dtype),
        }[name]

    def replace(self, **changes: Any) -> "ConvSpec":
        return dataclasses.replace(self, **changes)

    def with_numerics(self, **changes: Any) -> "ConvSpec":
        return self.replace(numerics=dataclasses.replace(self.numerics, **changes))

    def with_batch(self, batch: int) -> "ConvSpec":
        return self.replace(geometry=self.geometry.replace(batch=batch))

    def without_epilogue(self) -> "ConvSpec":
        """Returns a copy without bias, residual, norm or activation."""
        bare = self.replace(bias_dtype=None, residual_dtype=None, residual_broadcasts=())
        return bare.without_norm_and_activation()

    def without_norm_and_activation(self) -> "ConvSpec":
        return self.replace(activation=None, frequency_dtype=None, norm=None, returns_prenorm=False)

    def joined(self) -> "ConvSpec":
        """Returns the spec for the history and the chunk concatenated into one array."""
        if not self.has_history:
            return self
        time, *others = self.geometry.axes
        trimmed = dataclasses.replace(time, low=time.low + self.history_length * time.stride)
        time = trimmed if self.is_transposed else time.prepadded()
        geometry = self.geometry.replace(axes=(time, *others))
        return self.replace(geometry=geometry, has_history=False)

    def adjoint(self) -> "ConvSpec":
        """Returns the convolution whose input gradient gives this transposed one's sums.

        Its y is this one's x, and its weights are channels-last.
        """
        assert isinstance(self.geometry, TransposedGeometry)
        wide = formats.widened(self.numerics.accumulator)
        return self.without_epilogue().replace(
            geometry=self.geometry.adjoint,
            numerics=self.numerics.unrounded(wide if wide == "int32" else self.x_dtype),
            x_dtype=wide,
            weight_layout=Layout.CHANNELS_LAST,
            has_padding=False,
        )
