"""Reads benchdnn's problem descriptors, such as "mb2_ic3oc16_ih5oh5kh3ph1"."""

import re

from jaxconv.check.problems import Keywords
from jaxconv.spec import checks
from jaxconv.spec.geometry import Axis

_ENTRY = re.compile(r"(g|mb|[io]c|[iokspd][dhw])(\d{1,18})(?!\d)_?", re.ASCII)


def _quotient(value: int, divisor: int) -> int:
    """Divides as C does, rounding toward zero."""
    return -(-value // divisor) if value < 0 else value // divisor


def _axis(values: dict[str, int], letter: str) -> Axis | None:
    def get(name: str, default: int = 0) -> int:
        return values.get(name + letter, default)

    if not any(map(get, "ikodp")) and get("s", 1) == 1:
        return None
    for name in "ik":
        if not get(name):
            raise ValueError(f"{name}{letter} is missing or 0; give it a positive value.")
    stride = checks.integer(f"s{letter}", get("s", 1), least=1)
    axis = Axis(get("i"), get("k"), stride, get("d") + 1)  # Dilation counts from zero.
    outputs = get("o") or _quotient(axis.size + 2 * get("p") - axis.span, stride) + 1
    if outputs < 1:
        raise ValueError(f"k{letter}{axis.kernel} leaves no output; add padding with p{letter}.")
    total = axis.window(outputs).size - axis.size
    low = get("p", _quotient(total, 2) if get("o") else 0)
    # The padding after is any amount that gives that many outputs.
    high = next(each for each in (low, 0, total - low) if 0 <= low + each - total < stride)
    return Axis(axis.size, axis.kernel, stride, axis.dilation, low, high)


def parse(text: str) -> tuple[Keywords, bool]:
    """Returns the keys of a `[[case]]`, and whether it names a number of groups."""
    values, position = {}, 0
    while entry := _ENTRY.match(text, position):
        values[entry[1]], position = int(entry[2]), entry.end()
    rest = text[position:]
    if rest and not (values and rest.startswith("n")):
        raise ValueError(
            f"the descriptor {text[:80]!r} cannot be read from {rest[:20]!r}; write one like "
            "mb2_ic3oc16_ih5kh3ph1."
        )
    for name in ("ic", "oc"):
        if name not in values:
            raise ValueError(f"the descriptor {text[:80]!r} has no {name}; add it.")
    match [_axis(values, letter) for letter in "dhw"]:
        case [Axis() as d, None, None]:
            axes = [d, d, d]
        case [None, Axis() as h, None]:
            axes = [h, h]
        case [_, Axis(), Axis()] | [None, None, Axis()] as given:
            axes = [axis for axis in given if axis]
        case _:
            raise ValueError(
                f"the descriptor {text[:80]!r} needs sizes for w; or h; or h and w; or d; or all."
            )
    return {
        "name": rest[1:].strip('\\"') or text,
        "batch": values.get("mb", 2),
        "groups": values.get("g", 1),
        "in_channels": values["ic"],
        "out_channels": values["oc"],
        "padding": [[axis.low, axis.high] for axis in axes],
        **{
            key: [getattr(axis, key) for axis in axes]
            for key in ("size", "kernel", "stride", "dilation")
        },
    }, "g" in values
