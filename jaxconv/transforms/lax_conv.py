"""`lax.conv_general_dilated`'s equation as a convolution, a transposed one or a weight gradient."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.dispatch.request import Request
from jaxconv.ops import bilinear
from jaxconv.ops.conv import conv
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.spec import formats, symbolic
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import inverse
from jaxconv.spec.numerics import Numerics, has_recipes, mode_of, names_formats, sets_roundings
from jaxconv.transforms import options
from jaxconv.xla import padding, storage


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """The sizes and options of one equation. Its arrays are channels-last.

    Attributes:
      axes: With the size of lhs before it is dilated.
      spacing: `lhs_dilation`.
    """

    axes: tuple[Axis, ...]
    spacing: tuple[int, ...]
    out: tuple[int, ...]
    groups: int
    batch_groups: int
    numerics: Numerics
    implementation: ImplementationName | None

    def moved(self, move: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
        return storage.moved(move, array, self.numerics)

    def transposed(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        if list(order) == sorted(order):
            return array
        return self.moved(lambda each: each.transpose(order), array)

    def forward(self, x: jax.Array, w: jax.Array, key: jax.Array | None, **more: Any) -> jax.Array:
        more |= {"numerics": self.numerics, "key": key, "implementation": self.implementation}
        more |= {
            "dilation": [a.dilation for a in self.axes],
            "groups": self.groups * self.batch_groups,
        }
        strides = [axis.stride for axis in self.axes]
        if self.batch_groups > 1:
            x = self.moved(self._batch_groups_as_channels, x)
        if max(self.spacing) == 1:
            return conv(x, w, stride=strides, padding=[(a.low, a.high) for a in self.axes], **more)
        trimmed = [(axis.span - 1 - axis.low, axis.span - 1 - axis.high) for axis in self.axes]
        flipped = self.moved(lambda w: lax.rev(w, range(len(self.axes))), w)
        y = conv_transpose(x, flipped, stride=self.spacing, padding=trimmed, **more)
        if max(strides) == 1:
            return y
        return self.moved(lambda y: lax.slice(y, [0] * y.ndim, y.shape, [1, *strides, 1]), y)

    def _batch_groups_as_channels(self, x: jax.Array) -> jax.Array:
        by_group = x.reshape(self.batch_groups, x.shape[0] // self.batch_groups, *x.shape[1:])
        return lax.collapse(jnp.moveaxis(by_group, 0, -2), -2)

    def is_weight_gradient(self, x: jax.Array, w: jax.Array) -> bool:
        """Returns whether it has more taps than outputs, as the gradient of weights does."""
        if symbolic.is_any(*x.shape, *w.shape) or self.groups > 1 or self.implementation:
            return False
        # A weight gradient has another order, and other blocks.
        if mode_of(self.numerics).emulates_gpu or has_recipes(self.numerics):
            return False
        is_plain = not names_formats(
            dataclasses.replace(self.numerics, operands=None, out_dtype=None)
        )
        has_one_dilation = max(self.spacing) == 1 or all(a.dilation == 1 for a in self.axes)
        taps = math.prod(axis.kernel for axis in self.axes)
        return is_plain and has_one_dilation and taps > max(math.prod(self.out), 64)

    def as_weight_gradient(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Returns the same sums, with the input channels as a batch and the outputs as taps."""
        rank = len(self.axes)
        x, w = map(options.rounded, (x, w), self.numerics.operands)
        x = self.transposed(x, [rank + 1, *range(1, rank + 1), 0])
        w = self.transposed(w, [rank, *range(rank), rank + 1])
        if max(self.spacing) == 1:
            steps, lows = zip(*((axis.dilation, axis.low) for axis in self.axes), strict=True)
            total = self._weight_gradient(x, w, steps, lows)
            return self.transposed(total, [rank, *range(rank), rank + 1])
        # A dilated x slides over w, backwards.
        lows = tuple((n - 1) * a.stride - a.low for a, n in zip(self.axes, self.out, strict=True))
        total = self._weight_gradient(w, x, self.spacing, lows)

        def arrange(total: jax.Array) -> jax.Array:
            by_group = lax.rev(total, range(rank)).reshape(*total.shape[:-1], self.batch_groups, -1)
            return lax.collapse(by_group.transpose(rank + 2, *range(rank), rank + 1, rank), -2)

        return self.moved(arrange, total)

    def _weight_gradient(
        self, x: jax.Array, dy: jax.Array, strides: Sequence[int], lows: Sequence[int]
    ) -> jax.Array:
        axes = []
        for i, (own, stride, low) in enumerate(zip(self.axes, strides, lows, strict=True), start=1):
            axis = Axis(x.shape[i], self.out[i - 1], stride, own.stride, low)
            axes.append(dataclasses.replace(axis, high=axis.window(dy.shape[i]).size - axis.padded))
        geometry = Geometry(len(x), tuple(axes), x.shape[-1], dy.shape[-1], self.batch_groups)
        numerics = self.numerics.resolved(x.dtype.name, dy.dtype.name)
        sums = dataclasses.replace(numerics.for_tangents(), operands=None)
        spec = ConvSpec(geometry, sums, x.dtype.name, numerics.out_dtype)
        spec = spec.replace(has_own_numerics=sets_roundings(self.numerics))
        return bilinear.bind(x, dy, produce="w", spec=spec, request=Request())


def convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    numerics: Numerics,
    key: jax.Array | None,
    *,
    implementation: ImplementationName | None,
    shape: tuple[int, ...],
    **params: Any,
) -> jax.Array:
    """Returns the result of `lax.conv_general_dilated_p`, which has this `shape`."""
    numbers = params["dimension_numbers"]
    if lhs.ndim == 2:  # No spatial axes, so add one.
        params |= dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), (1,))
        params |= {"padding": [(0, 0)], "dimension_numbers": [(*each, 2) for each in numbers]}
        params |= {"implementation": implementation, "shape": (*shape, 1)}
        return convolution(lhs[..., None], rhs[..., None], numerics, key, **params)[..., 0]
    (n, c, *spatial), (o, i, *taps), (out_n, out_c, *out_spatial) = numbers
    windows = zip(
        spatial,
        taps,
        params["window_strides"],
        params["rhs_dilation"],
        params["padding"],
        strict=True,
    )
    call = _Convolution(
        tuple(Axis(lhs.shape[a], rhs.shape[k], s, d, *pad) for a, k, s, d, pad in windows),
        params["lhs_dilation"],
        tuple(shape[axis] for axis in out_spatial),
        params["feature_group_count"],
        params["batch_group_count"],
        numerics,
        implementation,
    )
    is_plain = max(call.spacing) == call.batch_groups == 1
    is_gradient = lhs.dtype.name in formats.FLOAT_DTYPES and call.is_weight_gradient(lhs, rhs)
    if is_plain and not is_gradient and [n, c, *spatial] == list(range(lhs.ndim)):
        y = call.forward(lhs, call.transposed(rhs, numbers[1]), key, layout="channels_first")
        y = call.transposed(y, inverse(numbers[2]))
    else:
        x, w = call.transposed(lhs, [n, *spatial, c]), call.transposed(rhs, [*taps, i, o])
        y = call.as_weight_gradient(x, w) if is_gradient else call.forward(x, w, key)
        y = call.transposed(y, inverse([out_n, *out_spatial, out_c]))
    # `lax` may write an equal symbolic size in another way.
    return y if y.shape == shape else padding.cropped(y, [0] * y.ndim, shape)
