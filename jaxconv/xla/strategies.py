"""The `reference`, `im2col` and `xla` implementations: which lowering each uses, and when."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

from jaxconv.spec import formats, symbolic
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Geometry
from jaxconv.xla import hardware, lowerings, patches, untiled, weight_lowerings, workspace
from jaxconv.xla.hardware import Arithmetic
from jaxconv.xla.method import Lowering, Method, Strategy
from jaxconv.xla.weight_lowerings import MOST_UNROLLED_TAPS

_CACHE_BYTES = 6 * 2**20
# Below this every lowering runs in microseconds, and one operation compiles fastest.
_TINY_FLOPS = 2**17


def _plain(lowering: Lowering, spec: ConvSpec, tile_positions: int | None = None) -> Method:
    accumulator = spec.numerics.accumulator
    return Method(lowering, Arithmetic(accumulator, accumulator), tile_positions)


def _is_depthwise(geometry: Geometry) -> bool:
    return 1 < geometry.groups == geometry.in_channels and geometry.taps <= MOST_UNROLLED_TAPS


def _has_narrow_image(geometry: Geometry) -> bool:
    """Returns whether there are so few channels that copying patches would be slow."""
    return geometry.rank < 3 and geometry.in_channels <= 8 and geometry.taps > 1


def _cpu_operand_dtype(spec: ConvSpec) -> str:
    accumulator = spec.numerics.accumulator
    if spec.geometry.groups > 1:
        return accumulator
    return hardware.dot_arithmetic(spec.operand_formats, accumulator, "cpu")[0]


def _matmul(family: ModuleType, geometry: Geometry, split: int | None = None) -> Lowering:
    """Returns a matmul from `family`, which is `lowerings` or `weight_lowerings`."""
    if geometry.groups > 1:
        return family.GROUPED_MATMUL
    return family.matmul(geometry.rank if split is None else split)


def _cpu_matmul(family: ModuleType, spec: ConvSpec, y_dtype: str) -> Method:
    """Returns a matmul whose tiles stay in cache, with enough rows to amortise reading w."""
    geometry, dtype = spec.geometry, _cpu_operand_dtype(spec)
    widths = formats.itemsize(dtype), formats.itemsize(y_dtype)
    split = patches.best_split(geometry, *widths)
    rows = max(_CACHE_BYTES // patches.row_bytes(geometry, split, *widths), 1024)
    # A pointwise layer builds no matrix, so tiles would only add copies.
    tile_positions = None if geometry.taps == 1 else rows
    lowering = _matmul(family, geometry, split)
    return Method(lowering, Arithmetic(dtype, spec.numerics.accumulator), tile_positions)


def _cpu_forward(spec: ConvSpec) -> Method:
    geometry = spec.geometry
    if symbolic.surely_above(_TINY_FLOPS, geometry.flops) or symbolic.is_any(*geometry.w_shape):
        return _plain(lowerings.CONV, spec)
    if _is_depthwise(geometry):
        return _plain(lowerings.DEPTHWISE, spec, max(2**20 // geometry.out_channels, 64))
    # A matmul wins with bfloat16 hardware, and on small images, where weights are most of the data.
    if (
        geometry.groups == 1
        and not geometry.is_symbolic  # A matmul needs tiles.
        and not _has_narrow_image(geometry)
        and (_cpu_operand_dtype(spec) == "bfloat16" or geometry.positions <= 128)
    ):
        return _cpu_matmul(lowerings, spec, spec.numerics.accumulator)
    if not _gains_from_planes(geometry):
        return _plain(lowerings.CONV, spec)
    if geometry.rank < 3:
        return _plain(lowerings.PLANES, spec)
    channels = geometry.in_channels + geometry.out_channels
    return _plain(lowerings.PLANES, spec, max(2**20 // channels, 6400))


def _gains_from_planes(geometry: Geometry) -> bool:
    """Returns whether XLA's 2-D kernels beat its general one on this 1-D or 3-D problem."""
    first = geometry.axes[0]
    if geometry.rank == 1:
        return first.dilation > 1 or (geometry.groups > 1 and geometry.terms < 16 * geometry.taps)
    if geometry.rank == 2 or first.kernel > MOST_UNROLLED_TAPS:
        return False
    if geometry.out_channels < 64 or geometry.groups > 1:  # The general kernel is very slow here.
        return geometry.taps > 1
    # With short sums in each plane, adding the planes up costs as much as it saves.
    return geometry.taps > first.kernel and geometry.terms // first.kernel > 256


def _cpu_weight_gradient(spec: ConvSpec) -> Method:
    geometry = spec.geometry
    if geometry.is_symbolic or geometry.flops < _TINY_FLOPS:
        return _plain(weight_lowerings.CONV, spec)
    if _is_depthwise(geometry):
        return _plain(weight_lowerings.DEPTHWISE, spec, max(2**16 // geometry.out_channels, 64))
    if _has_narrow_image(geometry):
        return _plain(weight_lowerings.CONV, spec)
    return _cpu_matmul(weight_lowerings, spec, _cpu_operand_dtype(spec))


def _needs_matmul(spec: ConvSpec, platform: str) -> bool:
    axes = spec.geometry.axes
    # cuDNN has no algorithm for some convolutions that are both strided and dilated.
    if any(axis.stride > 1 for axis in axes) and any(axis.dilation > 1 for axis in axes):
        return True
    # A dot gives float32 sums of half-precision operands, which a cuDNN convolution cannot.
    is_pointwise = spec.geometry.taps == spec.geometry.groups == 1
    return is_pointwise and not hardware.follows_lax(spec.numerics, platform)


def _library_call(
    lowering: Lowering, spec: ConvSpec, platform: str, operands: Sequence[str], rounding: str | None
) -> Method:
    # Three terms pay only on tensor cores. Depthwise layers use none, nor do ROCm's float32 ones.
    may_split = not 1 < spec.geometry.groups == spec.geometry.in_channels
    may_split &= platform != "rocm" or _needs_matmul(spec, platform)
    arithmetic = hardware.on_accelerator(
        operands, spec.numerics, platform, rounding, may_split=may_split
    )
    return Method(lowering, arithmetic, is_library_call=True)


def _tuned_forward(spec: ConvSpec, platform: str) -> Method:
    if platform == "cpu":
        return _cpu_forward(spec)
    is_matmul = _needs_matmul(spec, platform)
    lowering = _matmul(lowerings, spec.geometry) if is_matmul else lowerings.LIBRARY_CONV
    return _library_call(lowering, spec, platform, spec.operand_formats, spec.next_rounding)


def _tuned_weight_gradient(spec: ConvSpec, g_dtype: str, platform: str) -> Method:
    geometry, lowering = spec.geometry, weight_lowerings.CONV
    if platform == "cpu":
        return _cpu_weight_gradient(spec.replace(w_dtype=g_dtype))
    is_ours_to_shape = platform != "tpu" and not hardware.follows_lax(spec.numerics, platform)
    if _needs_matmul(spec, platform):
        lowering = _matmul(weight_lowerings, geometry)
    elif is_ours_to_shape and geometry.groups == 1 and not geometry.is_symbolic:
        lowering = weight_lowerings.BACKWARD_FILTER
    return _library_call(lowering, spec, platform, (spec.operand_formats[0], g_dtype), spec.w_dtype)


def _tuned_input_gradient(spec: ConvSpec, g_dtype: str, platform: str) -> Method | None:
    if platform == "cpu" or _needs_matmul(spec, platform) or spec.geometry.is_symbolic:
        return None
    operands = spec.replace(x_dtype=g_dtype).operand_formats
    method = _library_call(untiled.BACKWARD_DATA, spec, platform, operands, spec.x_dtype)
    if platform != "cuda" or method.arithmetic.rounded_to:
        return method
    # XLA would widen w after its taps are reversed, and then not recognise backward-data.
    widened = dataclasses.replace(method.arithmetic, operand_dtype=method.accumulator)
    return dataclasses.replace(method, arithmetic=widened)


def asks_library_for_wide_sums(spec: ConvSpec, platform: str) -> bool:
    """Returns whether a GPU's convolution library is to return the sums unrounded."""
    is_convolution = platform in ("cuda", "rocm") and not _needs_matmul(spec, platform)
    return is_convolution and not _tuned_forward(spec, platform).arithmetic.rounded_to


REFERENCE = Strategy(
    lambda spec, _: _plain(lowerings.PADDED_CONV, spec),
    lambda spec, *_: _plain(weight_lowerings.CONV, spec),
    workspace.LARGEST,
)
IM2COL = Strategy(
    lambda spec, _: _plain(_matmul(lowerings, spec.geometry), spec),
    lambda spec, *_: _plain(_matmul(weight_lowerings, spec.geometry), spec),
    workspace.DEFAULT,
)
TUNED = Strategy(_tuned_forward, _tuned_weight_gradient, workspace.DEFAULT, _tuned_input_gradient)
