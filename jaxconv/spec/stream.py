"""One chunk of a stream, as a convolution whose first axis is padded by its history."""

from collections.abc import Sequence

from jaxconv.spec import checks, geometry
from jaxconv.spec.geometry import PADDING_MODES, Axis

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
    has_history: bool,
) -> tuple[Axis, ...]:
    """Returns the axes for `causal_conv`'s arguments. The first's `low` is the history's length."""
    rank, time = len(sizes), geometry.unpadded_axes(sizes, kernel, stride, dilation)[0]
    if time.size % time.stride != 0:
        raise ValueError(
            f"x is a chunk of length {time.size}, which stride={time.stride} does not divide, so "
            f"the next chunk would start between outputs; pass a multiple of {time.stride}."
        )
    start, *modes = checks.per_axis("padding_mode", padding_mode, rank)
    checks.choice("padding_mode", start, PADDING_MODES)
    if not has_history and start not in _START_MODES:
        raise ValueError(
            f"padding_mode={start!r} would start a stream from its future; pass 'zeros' or "
            "'replicate' for the first axis, or make the first history yourself."
        )
    return geometry.build_axes(
        sizes,
        kernel,
        stride=stride,
        padding=[(_history_length(history_length, time), 0), *_other_entries(padding, rank - 1)],
        padding_mode=["zeros" if has_history else start, *modes],
        dilation=dilation,
    )


def _history_length(length: object, time: Axis) -> int:
    least, most = max(time.span - time.stride, 0), time.span - 1
    if length is None:
        return most
    length = checks.integer("history_length", length, least=0)
    if not least <= length <= most:
        raise ValueError(
            f"history_length={length} does not give one output for each stride of a chunk; with a "
            f"kernel that spans {time.span} and stride={time.stride}, pass {least} to {most}."
        )
    return length


def _other_entries(padding: object, count: int) -> tuple[object, ...]:
    if isinstance(padding, str):
        name = checks.choice("padding", padding, geometry.PADDING_NAMES)
        return ("same" if name == "causal" else name,) * count
    if count == 0 and padding not in (0, (), []):
        raise ValueError(
            f"padding={padding!r} is for the spatial axes after the first, and x has none; leave "
            "it out, and use history_length to shorten the causal padding."
        )
    if count == 1 and geometry.is_pair(padding):
        return (padding,)
    return checks.per_axis("padding", padding, count, "spatial axes after the first")
