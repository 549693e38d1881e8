"""Translates Flax's padding into that of `conv` and `conv_transpose`."""

from collections.abc import Sequence
from typing import Any, Literal

from jaxconv.spec import checks, geometry
from jaxconv.spec.geometry import Axis

type Pair = tuple[int, int]
type _Entry = int | Sequence[int] | Literal["valid", "same", "causal"]
type _FlaxName = Literal["SAME", "SAME_LOWER", "VALID", "CAUSAL", "CIRCULAR", "REFLECT"]
type Padding = _FlaxName | _Entry | Sequence[_Entry]

MODES = {"CIRCULAR": "circular", "REFLECT": "reflect"}
_NAMES = ("SAME", "SAME_LOWER", "VALID", "CAUSAL", *MODES, *geometry.PADDING_NAMES)
_TRANSPOSED_NAMES = ("SAME", "VALID", "CIRCULAR")


def check(padding: object, modes: Sequence[str]) -> None:
    """Raises on an unknown name, or on one that contradicts the padded axes' `modes`."""
    if not isinstance(padding, str):
        return
    if checks.choice("padding", padding, _NAMES) in MODES and set(modes) - {"zeros"}:
        raise ValueError(
            f"padding={padding!r} sets the mode itself, but padding_mode has {tuple(modes)}; "
            "leave padding_mode out, or give padding as amounts."
        )


def for_conv(padding: object, axes: Sequence[Axis]) -> tuple[Any, tuple[str, ...]]:
    """Returns the `padding` and `padding_mode` to pass to `conv`."""
    modes = tuple(axis.mode for axis in axes)
    if not isinstance(padding, str):
        return padding, modes
    if padding in MODES:  # Unlike "SAME", these ignore the stride.
        centred = [((axis.span - 1) // 2, axis.span // 2) for axis in axes]
        return centred, (MODES[padding],) * len(axes)
    if padding == "SAME_LOWER":
        return [geometry.padding_amounts("same", axis)[::-1] for axis in axes], modes
    return padding.lower(), modes


def check_transposed(padding: object, convention: str) -> None:
    is_flax = checks.choice("padding_convention", convention, ("flax", "torch")) == "flax"
    names = _TRANSPOSED_NAMES if is_flax else geometry.PADDING_NAMES
    entries = padding if isinstance(padding, tuple) else ()
    if (isinstance(padding, str) and padding not in names) or (
        is_flax and any(isinstance(each, str) for each in entries)
    ):
        other = "" if is_flax else " PyTorch's default is padding=0."
        raise ValueError(
            f"padding={padding!r} has no meaning with padding_convention={convention!r}; pass "
            f"amounts, or one of {', '.join(map(repr, names))}.{other}"
        )


def trimmed(entry: object, axis: Axis) -> Pair:
    """Returns what `conv_transpose` trims, given Flax's padding of the zero-dilated input."""
    overlap = axis.span - axis.stride
    if entry == "VALID":
        return 0, min(overlap, 0)
    if entry == "SAME":
        low = max(overlap, 0) // 2
        return low, overlap - low
    low, high = geometry.padding_amounts(entry, axis)
    return axis.span - 1 - low, axis.span - 1 - high


def wrapped(axis: Axis, transpose_kernel: bool) -> Pair:
    """Returns how much of each end of the output "CIRCULAR" folds back onto it."""
    overlap = axis.span - axis.stride
    low = (max(overlap, 0) + transpose_kernel) // 2
    return low, overlap - low
