"""Reads oneDNN's problem descriptors, such as "mb2_ic3oc16_ih5oh5kh3ph1" and "8x4:4x16"."""

import dataclasses
import re
from collections.abc import Callable

from jaxconv.check.problems import Keywords
from jaxconv.spec import checks
from jaxconv.spec.geometry import Axis

_ENTRY = re.compile(r"(g|mb|[io]c|[iokspd][dhw])(\d{1,18})(?!\d)_?", re.ASCII)
_SHAPE = r"\d{1,18}(?:x\d{1,18}){1,11}"
# Older logs add the result's shape, which follows from the other two.
_MATMUL = re.compile(rf"({_SHAPE}):({_SHAPE})(?::{_SHAPE})?_?(?:n(.*))?", re.ASCII)

type Entries = dict[str, int]  # One axis's values, by their first letter.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution, a deconvolution or an inner product, which may have no spatial axes."""

    name: str
    batch: int
    groups: int | None
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    outputs: tuple[int, ...]

    @property
    def fields(self) -> Keywords:
        """Its sizes, as the keys of a config."""
        axes = self.axes or (Axis(),)
        keys = ("size", "kernel", "stride", "dilation")
        return {
            "batch": self.batch,
            "groups": 1 if self.groups is None else self.groups,
            "in_channels": self.in_channels,
            "out_channels": self.out_channels,
            "padding": [[axis.low, axis.high] for axis in axes],
            **{key: [getattr(axis, key) for axis in axes] for key in keys},
        }

    def __str__(self) -> str:
        """Returns the descriptor as benchdnn prints it, which is what `--match` searches."""
        pairs = list(zip(self.axes, self.outputs, strict=True))
        letters = "dhw"[3 - len(pairs) :][: 1 if len(set(pairs)) == 1 else 3]

        def entries(name: str, values: list[int], default: int | None = None) -> str:
            shown = zip(letters, values, strict=False)
            return "" if {*values} == {default} else "".join(f"{name}{a}{v}" for a, v in shown)

        return "".join(
            [
                "" if self.groups is None else f"g{self.groups}",
                "" if self.batch == 2 else f"mb{self.batch}",
                f"ic{self.in_channels}" + entries("i", [axis.size for axis in self.axes]),
                f"oc{self.out_channels}" + entries("o", list(self.outputs)),
                entries("k", [axis.kernel for axis in self.axes]),
                entries("s", [axis.stride for axis in self.axes], 1),
                entries("p", [axis.low for axis in self.axes]),
                entries("d", [axis.dilation - 1 for axis in self.axes], 0),
                f"n{self.name}" if self.name else "",
            ]
        )


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The shapes of a matmul's operands: (..., M, K) and (..., K, N)."""

    name: str
    a: tuple[int, ...]
    b: tuple[int, ...]

    def __str__(self) -> str:
        shapes = ":".join("x".join(map(str, shape)) for shape in (self.a, self.b))
        return f"{shapes}_n{self.name}" if self.name else shapes


def is_matmul(text: str) -> bool:
    return bool(re.match(r"\d+x\d", text))


def parse(text: str, driver: str) -> Layer | Matmul:
    """Returns the sizes in a descriptor for benchdnn's "conv", "deconv", "ip" or "matmul"."""
    if driver == "matmul":
        return _matmul(text)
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
    if driver == "ip" and (others := values.keys() - {"mb", "ic", "oc", "id", "ih", "iw"}):
        raise ValueError(f"the descriptor {text[:80]!r} has {min(others)}; remove it, or --ip.")
    given = {
        letter: _AXES[driver](entries, letter)
        for letter in "dhw"
        if (entries := _entries(values, letter))
    }
    letters = {"d": "ddd", "h": "hh"}.get(spelled := "".join(given), spelled)
    if letters in ("dh", "dw") or not (letters or driver == "ip"):
        raise ValueError(
            f"the descriptor {text[:80]!r} needs sizes for w; or h; or h and w; or d; or all. An "
            "inner product needs --ip before it."
        )
    return Layer(
        rest[1:],
        values.get("mb", 2),
        values.get("g"),
        values["ic"],
        values["oc"],
        tuple(given[letter][0] for letter in letters),
        tuple(given[letter][1] for letter in letters),
    )


def _matmul(text: str) -> Matmul:
    if not (match := _MATMUL.fullmatch(text)):
        raise ValueError(f"the descriptor {text[:80]!r} cannot be read; write one like 8x4:4x16.")
    a, b = (tuple(map(int, shape.split("x"))) for shape in match.group(1, 2))
    batches = zip(a[:-2], b[:-2], strict=False)
    if len(a) != len(b) or a[-1] != b[-2] or any(len({*pair, 1}) > 2 for pair in batches):
        raise ValueError(
            f"the shapes in {text[:80]!r} do not fit; write MxK:KxN, with the same number of batch "
            "sizes before each, which are equal or 1."
        )
    return Matmul(match[3] or "", a, b)


def _entries(values: dict[str, int], letter: str) -> Entries:
    """Returns an axis's values, or none if they are all defaults."""
    entries = {name[0]: value for name, value in values.items() if name[1:] == letter}
    return entries if any(value != (name == "s") for name, value in entries.items()) else {}


def _quotient(value: int, divisor: int) -> int:
    """Divides as C does, rounding toward zero."""
    return -(-value // divisor) if value < 0 else value // divisor


def _unpadded(entries: Entries, letter: str) -> Axis:
    for name in "ik":
        if not entries.get(name):
            raise ValueError(f"{name}{letter} is missing or 0; give it a positive value.")
    stride = checks.integer(f"s{letter}", entries.get("s", 1), least=1)
    return Axis(entries["i"], entries["k"], stride, entries.get("d", 0) + 1)  # d0 is no dilation.


def _conv_axis(entries: Entries, letter: str) -> tuple[Axis, int]:
    axis, given = _unpadded(entries, letter), entries.get("o")
    outputs = given or _quotient(axis.size + 2 * entries.get("p", 0) - axis.span, axis.stride) + 1
    if outputs < 1:
        raise ValueError(f"k{letter}{axis.kernel} leaves no output; add padding with p{letter}.")
    total = axis.window(outputs).size - axis.size
    low = entries.get("p", _quotient(total, 2) if given else 0)
    # The padding after is any amount that gives that many outputs.
    high = next(each for each in (low, 0, total - low) if 0 <= low + each - total < axis.stride)
    return dataclasses.replace(axis, low=low, high=high), outputs


def _deconv_axis(entries: Entries, letter: str) -> tuple[Axis, int]:
    axis, given = _unpadded(entries, letter), entries.get("o")
    untrimmed = axis.window(axis.size).size
    outputs = given or untrimmed - 2 * entries.get("p", 0)
    if outputs < 1:
        raise ValueError(f"p{letter}{entries['p']} leaves no output; make it smaller.")
    low = entries.get("p", _quotient(untrimmed - outputs, 2))
    return dataclasses.replace(axis, low=low, high=untrimmed - outputs - low), outputs


def _inner_product_axis(entries: Entries, letter: str) -> tuple[Axis, int]:
    """An inner product is a convolution whose kernel covers the whole input."""
    return Axis(entries["i"], entries["i"]), 1


# Each returns a padded axis, and its number of outputs.
_AXES: dict[str, Callable[[Entries, str], tuple[Axis, int]]] = {
    "conv": _conv_axis,
    "deconv": _deconv_axis,
    "ip": _inner_product_axis,
}
