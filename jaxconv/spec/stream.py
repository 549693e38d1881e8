"""One chunk of a stream, as a convolution whose first axis is continued by its history."""

import dataclasses
import math
from collections.abc import Sequence

from jaxconv.spec import checks, formats, geometry, symbolic, transposed
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.formats import Shaped
from jaxconv.spec.geometry import PADDING_MODES, Axis
from jaxconv.spec.plan import ALLOCATION_SLACK

_START_MODES = ("zeros", "replicate")


def build_axes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: object = 1,
    padding: object = "same",
    padding_mode: object = "zeros",
    dilation: object = 1,
    history_length: object = None,
    given_length: int | None,
) -> tuple[Axis, ...]:
    """Returns the axes for `causal_conv`'s arguments, given the length of any history.

    The first axis's `low` is how far before the chunk its first window begins.
    """
    rank, time = len(sizes), geometry.unpadded_axes(sizes, kernel, stride, dilation)[0]
    if symbolic.is_any(time.size) and time.size % time.stride != 0:
        raise ValueError(
            f"x is a chunk of the symbolic length {time.size}, which stride={time.stride} does not "
            f"divide, so the next history has no one shape; pass a multiple of {time.stride}."
        )
    start, *modes = checks.per_axis("padding_mode", padding_mode, rank)
    checks.choice("padding_mode", start, PADDING_MODES)
    low = _history_length(history_length, time)
    if given_length is None:
        start_mode(padding_mode, rank, "a stream", "make the first history yourself")
    elif given_length in history_lengths(time):
        # Where windows leave gaps, a history that fills one is of a window that is already done.
        low = given_length - (time.stride if given_length >= time.span else 0)
    if given_length is None and start == "replicate" and time.size == 0:
        raise ValueError(
            "x is an empty chunk, which has no frame for padding_mode='replicate' to start a "
            "stream with; skip the call, and keep history=None."
        )
    # A chunk may be too short for any window, which no other convolution allows.
    enough = time.size if symbolic.is_any(time.size) else max(time.size, time.span - low)
    first, *others = geometry.build_axes(
        [enough, *sizes[1:]],
        kernel,
        stride=stride,
        padding=[(low, 0), *_other_entries(padding, rank - 1)],
        padding_mode=[start if given_length is None else "zeros", *modes],
        dilation=dilation,
    )
    return (dataclasses.replace(first, size=time.size), *others)


def build_transposed_axes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    padding: object = "same",
    output_padding: object = 0,
    **options: object,
) -> tuple[Axis, ...]:
    """Returns the axes for `causal_conv_transpose`'s arguments."""
    count, is_empty = len(sizes) - 1, sizes[0] == 0
    first, *others = transposed.build_axes(
        [1 if is_empty else sizes[0], *sizes[1:]],
        kernel,
        padding=["causal", *_other_entries(padding, count)],
        output_padding=[0, *_other_entries(output_padding, count, "output_padding")],
        **options,
    )
    return (dataclasses.replace(first, size=0) if is_empty else first, *others)


def start_mode(padding_mode: object, rank: int, what: str, other_fix: str) -> str:
    """Returns the first axis's mode, which must not read the future."""
    mode = checks.per_axis("padding_mode", padding_mode, rank)[0]
    if mode not in _START_MODES:
        raise ValueError(
            f"padding_mode={mode!r} would start {what} from its future; pass 'zeros' or "
            f"'replicate' for the first axis, or {other_fix}."
        )
    return str(mode)


def history_lengths(time: Axis) -> range:
    """Returns the lengths that a history can have: one for each phase of the stride."""
    least = max(time.span - time.stride, 0)
    return range(least, least + time.stride)


def next_history_length(spec: ConvSpec) -> int:
    time = spec.geometry.axes[0]
    if spec.is_transposed or time.size % time.stride == 0:
        return spec.history_length
    lengths = history_lengths(time)
    return lengths[(spec.history_length + time.size - lengths.start) % time.stride]


def _history_length(length: object, time: Axis) -> int:
    least, most = history_lengths(time).start, time.span - 1
    if length is None:
        return most
    length = checks.integer("history_length", length, least=0)
    if not least <= length <= most:
        raise ValueError(
            f"history_length={length} does not give one output for each stride of a chunk; with a "
            f"kernel that spans {time.span} and stride={time.stride}, pass {least} to {most}."
        )
    return length


def _other_entries(value: object, count: int, name: str = "padding") -> tuple[object, ...]:
    if isinstance(value, str) and name == "padding":
        chosen = checks.choice(name, value, geometry.PADDING_NAMES)
        return ("same" if chosen == "causal" else chosen,) * count
    if count == 0 and value not in (0, (), []):
        raise ValueError(
            f"{name}={value!r} is for the spatial axes after the first, and x has none; leave it "
            "out. In causal_conv, history_length shortens the causal padding."
        )
    if count == 1 and name == "padding" and geometry.is_pair(value):
        return (value,)
    return checks.per_axis(name, value, count, "spatial axes after the first")


def check_segment_ids(ids: Shaped, spec: ConvSpec, has_history: bool) -> None:
    batch, length = spec.geometry.x_shape[:2]
    if "int" not in str(ids.dtype):
        raise TypeError(f"segment_ids has dtype {ids.dtype}; pass integers.")
    if tuple(ids.shape) not in [(batch, length), *[(batch, length + 1)] * has_history]:
        raise ValueError(
            f"segment_ids has shape {tuple(ids.shape)}; pass shape {(batch, length)}, an id for "
            "each frame. With a history, the id of its last frame may come first."
        )


def with_windows_apart(spec: ConvSpec) -> ConvSpec:
    """Returns the spec for an x that holds a copy of each output's window, one after another."""
    time, *others = spec.geometry.axes
    apart = Axis(time.out * time.kernel, time.kernel, stride=time.kernel)
    windows = spec.replace(geometry=spec.geometry.replace(axes=(apart, *others)), has_history=False)
    if spec.workspace_limit is None:
        return windows
    elements = math.prod(windows.geometry.x_shape) + math.prod(spec.geometry.padded_shape)
    copies = 2 * elements * formats.itemsize(spec.x_dtype) + ALLOCATION_SLACK
    if copies >= spec.workspace_limit:
        raise ValueError(
            f"workspace_limit={spec.workspace_limit} is less than the {copies} bytes that "
            "segment_ids needs for copies of the windows; pass a larger one, or shorter chunks."
        )
    return windows.replace(workspace_limit=spec.workspace_limit - copies)
