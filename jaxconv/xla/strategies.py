"""The `reference`, `im2col` and `xla` implementations: which lowering each uses, and when."""

import functools
import pathlib

from jax import lax

from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.formats import FORMATS
from jaxconv.spec.geometry import Geometry
from jaxconv.xla import lowerings, weight_lowerings, workspace
from jaxconv.xla.method import Lowering, Method, Strategy

DEFAULT_WORKSPACE = 2**30
# Unrolling more taps than this takes longer to compile than it saves.
_MOST_UNROLLED_TAPS = 64


def _plain(lowering: Lowering, spec: ConvSpec, tile_positions: int | None = None) -> Method:
    accumulator = spec.numerics.accumulator
    return Method(lowering, accumulator, accumulator, tile_positions=tile_positions)


def _both_are(spec: ConvSpec, dtype: str) -> bool:
    return spec.operand_formats == (dtype, dtype) and spec.numerics.accumulator == "float32"


def _is_depthwise(geometry: Geometry) -> bool:
    return 1 < geometry.groups == geometry.in_channels and geometry.taps <= _MOST_UNROLLED_TAPS


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    """Whether this x86 CPU has bfloat16 dot products, which double a matmul's speed."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def _has_fast_bfloat16(spec: ConvSpec) -> bool:
    geometry = spec.geometry
    return (
        _both_are(spec, "bfloat16")
        and geometry.groups == 1
        and min(geometry.terms, geometry.out_channels, geometry.positions) >= 32
        and _cpu_multiplies_bfloat16()
    )


def _cpu_matmul(lowering: Lowering, spec: ConvSpec, row_elements: int) -> Method:
    """Tiles keep the patch matrix in cache, but have enough rows to repay packing the weights."""
    dtype = "bfloat16" if _has_fast_bfloat16(spec) else spec.numerics.accumulator
    positions = max(2**23 // (row_elements * formats.itemsize(dtype)), 512)
    return Method(lowering, dtype, spec.numerics.accumulator, tile_positions=positions)


def _cpu_forward(spec: ConvSpec) -> Method:
    geometry = spec.geometry
    if _is_depthwise(geometry):
        return _plain(lowerings.DEPTHWISE, spec, max(2**20 // geometry.out_channels, 64))
    if geometry.groups == 1 and (geometry.taps == 1 or _has_fast_bfloat16(spec)):
        return _cpu_matmul(lowerings.PATCH_MATMUL, spec, geometry.terms + geometry.out_channels)
    if geometry.rank < 3:
        return _plain(lowerings.PLANES, spec)
    if geometry.axes[0].kernel > _MOST_UNROLLED_TAPS:
        return _plain(lowerings.CONV, spec)
    channels = geometry.in_channels + geometry.out_channels
    return _plain(lowerings.PLANES, spec, max(2**20 // channels, 4096))


def _cpu_weight_gradient(spec: ConvSpec) -> Method:
    geometry = spec.geometry
    if _is_depthwise(geometry):
        return _plain(weight_lowerings.DEPTHWISE, spec, max(2**16 // geometry.out_channels, 64))
    row_elements = geometry.taps * geometry.in_channels + geometry.out_channels
    return _cpu_matmul(weight_lowerings.PATCH_MATMUL, spec, row_elements)


def _accelerator(conv: Lowering, matmul: Lowering, spec: ConvSpec, platform: str) -> Method:
    geometry, accumulator = spec.geometry, spec.numerics.accumulator
    # cuDNN has no algorithm for some convolutions that are both strided and dilated.
    awkward = any(axis.stride > 1 for axis in geometry.axes) and any(
        axis.dilation > 1 for axis in geometry.axes
    )
    lowering = matmul if awkward or geometry.taps == geometry.groups == 1 else conv
    if platform != "cuda" or accumulator != "float32":
        return _plain(lowering, spec)
    for dtype in formats.HALF_DTYPES:
        if lowering is matmul and _both_are(spec, dtype):
            return Method(lowering, dtype, accumulator, lax.Precision.DEFAULT)
    # cuDNN cannot return float32 sums of half operands, but TF32 tensor cores hold them exactly.
    if all(FORMATS[name].fits_in(FORMATS["tf32"]) for name in spec.operand_formats):
        return Method(lowering, "float32", accumulator, lax.Precision.DEFAULT)
    return _plain(lowering, spec)


def _tuned_forward(spec: ConvSpec, platform: str) -> Method:
    if platform == "cpu":
        return _cpu_forward(spec)
    return _accelerator(lowerings.CONV, lowerings.PATCH_MATMUL, spec, platform)


def _tuned_weight_gradient(spec: ConvSpec, platform: str) -> Method:
    if platform == "cpu":
        return _cpu_weight_gradient(spec)
    return _accelerator(weight_lowerings.CONV, weight_lowerings.PATCH_MATMUL, spec, platform)


def _always(forward: Lowering, weight_gradient: Lowering, default_workspace: int) -> Strategy:
    return Strategy(
        lambda spec, _: _plain(forward, spec),
        lambda spec, _: _plain(weight_gradient, spec),
        default_workspace,
    )


REFERENCE = _always(lowerings.PADDED_CONV, weight_lowerings.CONV, workspace.LARGEST)
IM2COL = _always(lowerings.PATCH_MATMUL, weight_lowerings.PATCH_MATMUL, DEFAULT_WORKSPACE)
TUNED = Strategy(_tuned_forward, _tuned_weight_gradient, DEFAULT_WORKSPACE)
