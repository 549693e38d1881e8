"""Copies blocks of the operands into scratch in 32-bit words, with their padding and rounding."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from jaxconv.cpu import winograd
from jaxconv.cpu.blocking import LINE, Blocking, plane
from jaxconv.cpu.codegen import ir, scalar_jax
from jaxconv.cpu.codegen.elementwise import Extent, elementwise
from jaxconv.cpu.codegen.ir import Int, Pointer, Type, Value
from jaxconv.cpu.codegen.views import View, dense_strides
from jaxconv.cpu.integers import packing as integer_packing
from jaxconv.cpu.layer import Slide
from jaxconv.numerics import rounding
from jaxconv.spec import formats


def needed_rounding(dtype: str, target: str | None) -> str | None:
    """Returns the format that an operand must be rounded to, unless its type already fits."""
    return None if formats.after_rounding(dtype, target) == dtype else target


def copy(target: View, source: View, extents: Sequence[Extent], lanes: int, to: str | None) -> None:
    """Copies a block, and rounds it if `to` names a format."""

    def rounded(values: list[Value], _: Int) -> list[Value]:
        if to is None:
            return values
        value = scalar_jax.apply(rounding.round_to, *values, target=to)
        return [ir.select(value.equals(value), value, math.nan)]  # A payload might not fit.

    elementwise(target.base.address.function, [target], [source], extents, lanes, rounded, source)


def clear_if_short(
    buffer: Pointer, floats: int, extents: Sequence[Extent], sizes: Sequence[int]
) -> None:
    """Zeroes a buffer that a block at the edge of an array will not fill."""
    gaps = ir.dot(
        [size - e.length for e, size in zip(extents, sizes, strict=True)], [1] * len(sizes)
    )
    for is_short in buffer.address.function.cases(gaps > 0):
        if is_short:
            buffer.clear(floats)


def _copied_from(index: Value, slide: Slide) -> Int:
    """Returns the index of the input that is copied to an index in non-zero padding."""
    last = slide.size - 1
    if slide.mode == "replicate" or last == 0:
        return ir.minimum(ir.maximum(index, 0), last)
    period = slide.size if slide.mode == "circular" else 2 * last
    wrapped = (index % period + period) % period
    return wrapped if slide.mode == "circular" else ir.minimum(wrapped, period - wrapped)


def _clear_slots(packed: View, start: Int, stop: Int, byte: Int) -> None:
    for has_any in packed.base.address.function.cases(start < stop):
        if has_any:
            packed.moved(start).pointer.clear((stop - start) * packed.strides[0], byte)


def pack_window(
    blocking: Blocking,
    buffer: Pointer,
    x: View,
    history: View | None,
    box: list[Int],
    channels: Sequence[Extent],
    lanes: int,
    integers: integer_packing.Window | None = None,
) -> None:
    """Packs a box's window. The views of x and its history start at the block's first channel."""
    f, spec, origin = buffer.address.function, blocking.layer.spec, blocking.origin(box)
    to = needed_rounding(spec.x_dtype, spec.numerics.operands[0])
    copy_block = integers.copy if integers else functools.partial(copy, to=to)
    padding = integers.padding if integers else 0

    def stretch(axis: int, target: View, source: View, first: Int, count: Int) -> None:
        """Packs `count` slots from the inputs at `first` and on, none of which is padding."""
        window, (stride, *others) = blocking.windows[axis], source.strides
        source = source.moved(first).with_strides((stride * window.spacing, *others))
        if axis == len(blocking.slides) - 1:
            return copy_block(target, source, [Extent(count, window.length), *channels], lanes)
        for slot in f.range(count):
            past = history.at(first + slot) if history and axis == 0 else None
            fill(axis + 1, target.at(slot), source.at(slot), past)

    def fill(axis: int, packed: View, source: View, past: View | None) -> None:
        slide, window = blocking.slides[axis], blocking.windows[axis]
        reach = slide.end(blocking.boxes[axis] * blocking.box[axis])

        def slots_before(index: int, first: Int) -> Int:
            if index <= slide.offsets[0] or index >= reach:
                return 0 if index <= slide.offsets[0] else window.length
            distance = ir.maximum(index - first, 0)
            return ir.minimum((distance + (window.spacing - 1)) // window.spacing, window.length)

        for run in f.range(len(window.starts)):
            start = (
                window.starts[0] if isinstance(run, int) else (f.table(window.starts) + run).load()
            )
            first, target = origin[axis] * slide.stride + start, packed.moved(run * window.length)
            # The last box may overhang. What no output reads is packed as zeros, whatever the mode.
            end = slide.end(slide.steps)
            low, high = slots_before(min(0, end), first), slots_before(min(slide.size, end), first)
            filled = high if slide.mode == "zeros" else slots_before(end, first)
            _clear_slots(target, filled, window.length, padding)
            if slide.mode == "zeros":
                if past and slide.history:
                    stretch(axis, target, past, first + slide.history, low)
                else:
                    _clear_slots(target, 0, low, padding)
                stretch(axis, target.moved(low), source, first + low * window.spacing, high - low)
                continue
            # The inside is one stretch, and each slot of padding is another.
            for counter in f.range(low + 1 + (filled - high)):
                piece = f.typed(counter, ir.INDEX)
                slot = ir.select(piece > low, piece + high - low - 1, piece)
                count = ir.select(piece.equals(low), high - low, 1)
                index = _copied_from(first + slot * window.spacing, slide)
                stretch(axis, target.moved(slot), source, index, count)

    if not integers:  # Any integer will do where the weights are zero.
        clear_if_short(buffer, blocking.window_floats, channels[1:], [blocking.inputs])
    fill(0, View(buffer, blocking.window_strides), x, None)


def _transform_window(blocking: Blocking, target: Pointer, window: Pointer, lanes: int) -> None:
    """Applies Winograd's input transform to a packed window."""
    inner, rank = blocking.transformed, blocking.winograd_axes
    strides = blocking.window_strides[:-2]
    tiles = (*strides[:-rank], *(stride * winograd.OUTPUTS for stride in strides[-rank:]))
    winograd.transform(
        window.address.function,
        winograd.INPUT,
        View(target, (*inner.window_strides[:-2], 1, *point_strides(rank, inner.window_floats))),
        View(window, (*tiles, 1, *strides[-rank:])),
        [*(each.slots for each in inner.windows), blocking.groups * blocking.inputs],
        lanes,
    )


def point_strides(rank: int, floats: int) -> tuple[int, ...]:
    """Returns the strides between the buffers of Winograd's points, each of this size."""
    return dense_strides([*[winograd.POINTS] * rank, plane(floats)])[:-1]


def pack_halves(
    blocking: Blocking, buffer: Pointer, floats: int, pack: Callable[[Pointer, Int], None]
) -> None:
    """Packs one block, or two whose bfloat16 values then share the first one's 32-bit words."""
    f = buffer.address.function
    for half in f.range(blocking.halves):
        pack(buffer + half * floats, half)
    if blocking.halves == 2:
        for offset in f.range(floats, step=LINE):
            words = buffer.to("i32") + offset
            words.store((words.load(LINE) >> 16) | (words + floats).load(LINE))


def ready_window(
    blocking: Blocking,
    scratch: Mapping[str, Pointer],
    pack: Callable[[Pointer, Int], None],
    lanes: int,
) -> Pointer:
    """Packs a window, and returns the buffer that the micro-kernel is to read it from."""
    pack_halves(blocking, scratch["window"], blocking.window_floats, pack)
    if not blocking.winograd_axes:
        return scratch["window"]
    _transform_window(blocking, scratch["transformed window"], scratch["window"], lanes)
    return scratch["transformed window"]


def is_finite(blocking: Blocking, buffer: Pointer, floats: int, is_asked: Value) -> Value:
    """Returns whether `is_asked` is true and a packed block holds no inf or NaN."""
    f = buffer.address.function
    words = Type("i16" if blocking.halves == 2 else "i32", LINE * blocking.halves)
    exponent = 0x7F80 << (words.bits - 16)
    largest = f.variable(0, words)
    for offset in f.range(ir.select(is_asked, floats, 0), step=LINE):
        found = (buffer + offset).to(words.element).load(words.lanes) & exponent
        largest.set(largest.get().intrinsic("smax", found))
    flags = (
        largest.get().equals(exponent).cast("bitcast", Type("i32" if words.lanes == 32 else "i16"))
    )
    return is_asked & flags.equals(0)
