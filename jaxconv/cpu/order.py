"""The choices that decide the order of a sum.

In float32 the direct kernels make them without regard to the host, and the forward kernel also
without regard to the batch or the size of x. Change one, and results change in their last bits.
"""

import math

from jaxconv.cpu import boxes, weight_gradient, winograd
from jaxconv.cpu.blocking import LINE
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.integers.dots import Dot
from jaxconv.cpu.layer import Layer, Slide, cdiv, round_up
from jaxconv.cpu.microkernel import DOT_LANES, Product
from jaxconv.spec.formats import BYTE_INTEGERS
from jaxconv.spec.numerics import mode_of

_TERMS_PER_BLOCK, _WINOGRAD_TERMS_PER_BLOCK = 432, 72
_MOST_INPUTS = 256
_POSITIONS_PER_BOX = 448
_TASKS_WANTED = 256
_MOST_SHARE_BYTES = 2**23


def count_winograd_axes(layer: Layer) -> int:
    """Returns how many of the last axes use Winograd's method, if it is allowed and faster."""

    def suits(slide: Slide) -> bool:
        is_dense = slide.kernel == winograd.TAPS == slide.offsets[-1] - slide.offsets[0] + 1
        return is_dense and slide.stride == 1 and slide.steps >= winograd.OUTPUTS - 1

    slides, is_allowed = layer.slides, mode_of(layer.spec.numerics).allows_winograd
    if layer.is_integer or not is_allowed or min(layer.inputs, layer.outputs) < LINE:
        return 0
    if any(slide.phases > 1 or len(slide.taps) < slide.kernel for slide in slides):
        return 0
    axes = 0 if not suits(slides[-1]) else 1 + suits(slides[-2])
    # Too few tiles would not repay transforming the weights.
    return next((n for n in range(axes, 0, -1) if layer.steps >= 10 * winograd.OUTPUTS**n), 0)


def choose_product(layer: Layer, host: Host, winograd_axes: int, may_dot: bool) -> Product:
    """Returns what the lanes of a vector hold. The weight gradient has no dot product form."""
    if layer.has_narrow_groups:
        return Product.BY_GROUP
    if layer.is_integer:
        return Product.OUTER
    if may_dot and layer.outputs <= 4 and layer.inputs >= 2 * DOT_LANES:
        return Product.DOT
    if host.has_bfloat16_dot and layer.has_bfloat16_operands and not winograd_axes:
        return Product.BFLOAT16_PAIRS
    return Product.OUTER


def choose_dot(layer: Layer, host: Host) -> Dot | None:
    """Returns the instruction for a layer of integers. All give the same sums."""
    if not layer.is_integer:
        return None
    are_bytes = layer.spec.x_dtype in BYTE_INTEGERS and layer.spec.w_dtype == "int8"
    return Dot.BYTES if host.has_vnni and are_bytes and not layer.has_narrow_groups else Dot.PAIRS


def input_block(layer: Layer, product: Product, winograd_axes: int, depth: int) -> int:
    """Returns how many words of `depth` input channels one chain of FMAs covers."""
    axes, is_transposed = layer.spec.geometry.axes, layer.spec.is_transposed
    taps = math.prod(cdiv(axis.kernel, axis.stride if is_transposed else 1) for axis in axes)
    terms, multiple = _TERMS_PER_BLOCK, DOT_LANES if product is Product.DOT else 1
    if winograd_axes:
        taps //= winograd.TAPS**winograd_axes
        terms, multiple = _WINOGRAD_TERMS_PER_BLOCK, LINE
    elif product is Product.DOT:
        terms *= DOT_LANES
    channels = cdiv(layer.inputs, 2 if product is Product.BFLOAT16_PAIRS else depth)
    # A panel holds the taps of every phase.
    most = min(3 * terms // (2 * taps), 4 * terms // layer.spec.geometry.taps, _MOST_INPUTS)
    most = max(3 * terms // (2 * taps) if winograd_axes else most, LINE)

    def cycles(size: int) -> float:
        return cdiv(channels, size) * (taps * size + (8 if size % LINE else 4))

    return min(range(multiple, min(most, round_up(channels, multiple)) + 1, multiple), key=cycles)


def count_shares(layer: Layer, box_count: int) -> int:
    """Returns enough shares to give many cores a task each, where their sums take little memory."""
    elements, limit = weight_gradient.elements(layer), layer.spec.workspace_limit
    blocks = layer.groups // 32 if layer.has_narrow_groups else elements // (48 * _TERMS_PER_BLOCK)
    room = _MOST_SHARE_BYTES if limit is None else min(_MOST_SHARE_BYTES, limit // 2)
    wanted = min(
        _TASKS_WANTED // max(blocks, 1), layer.steps // 768, room // (4 * elements), box_count
    )
    return 1 << (max(wanted, 1).bit_length() - 1)


def weight_gradient_boxes(layer: Layer, winograd_axes: int) -> list[tuple[int, ...]]:
    """Returns the boxes of positions that one chain of FMAs may cover, from the best."""
    positions = _POSITIONS_PER_BOX * 2**winograd_axes
    if (limit := layer.spec.workspace_limit) is not None:
        positions = min(positions, limit // 2**13)
    every = list(boxes.shrinking(layer, winograd_axes))
    return [box for box in every if math.prod(box) <= positions] or every[-1:]
