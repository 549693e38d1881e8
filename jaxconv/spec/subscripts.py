"""Parses einsum subscripts, with sliding windows such as "(h+r)", into a `Sum`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxconv.spec import checks, symbolic
from jaxconv.spec.geometry import INDEX_LIMIT, build_axes
from jaxconv.spec.summation import Mirror, Rule, Sum, Window

type Shape = tuple[int, ...]
type Term = list[tuple[str, ...]]  # For each axis: one index, or the two of a window.

_AXIS = r"\.\.\.|[a-zA-Z]|\([a-zA-Z]\+[a-zA-Z]\)"
_GRAMMAR = re.compile(rf"((?:{_AXIS})*),((?:{_AXIS})*)(?:->((?:\.\.\.|[a-zA-Z])*))?")
_ELLIPSIS = ("...",)


def parse(subscripts: object, shapes: Mapping[str, Shape | None]) -> dict[str, Term]:
    """Returns the axes of "a", "b" and the output "c". The last axis under "..." is "...0"."""
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts={subscripts!r} is not a string; pass one like 'ik,kj->ij'.")
    match = _GRAMMAR.fullmatch("".join(subscripts.split()))
    if match is None:
        raise ValueError(
            f"subscripts={subscripts!r} cannot be read; name the axes of two operands with "
            "letters, as in 'ik,kj->ij', with a window written as in 'n(h+r)c,rco->nho'."
        )
    terms = {
        name: [tuple(axis.strip("()").split("+")) for axis in re.findall(_AXIS, text or "")]
        for name, text in zip("abc", match.groups(), strict=True)
    }
    for name, term in terms.items():
        if repeated := [index for index in _indices(term) if _indices(term).count(index) > 1]:
            where = "the output" if name == "c" else name
            raise ValueError(
                f"subscripts={subscripts!r} uses {repeated[0]!r} twice in {where}; give each axis "
                "its own index, and take any diagonal first, with jnp.diagonal."
            )
    used = _indices(terms["a"] + terms["b"])
    if match[3] is None:
        if any(len(axis) > 1 for axis in terms["a"] + terms["b"]):
            raise ValueError(f"subscripts={subscripts!r} has a window; add '->' and the output.")
        once = sorted(index for index in used if used.count(index) == 1 and index != "...")
        terms["c"] = [(index,) for index in (["...", *once] if "..." in used else once)]
    if unknown := set(_indices(terms["c"])) - {*used, "..."}:
        raise ValueError(
            f"subscripts={subscripts!r} has {min(unknown)!r} in the output only; add it to an "
            "operand, or remove it."
        )
    return _without_ellipses(subscripts, terms, shapes)


def _indices(term: Term) -> list[str]:
    return [index for axis in term for index in axis]


def _without_ellipses(
    subscripts: str, terms: dict[str, Term], shapes: Mapping[str, Shape | None]
) -> dict[str, Term]:
    spare = {}
    for name, term in terms.items():
        if (shape := shapes[name]) is None:
            continue
        named = len(term) - (_ELLIPSIS in term)
        if len(shape) < named or (len(shape) > named and _ELLIPSIS not in term):
            raise ValueError(
                f"{name} has shape {shape}, but subscripts={subscripts!r} names {named} of its "
                "axes; pass one index for each axis."
            )
        spare[name] = len(shape) - named
    known = [spare[name] for name in "ab" if name in spare]
    most = max(known if len(known) == 2 else spare.values(), default=0)
    expanded = {}
    for name, term in terms.items():
        count = most if name == "c" else spare.get(name, most)
        axes = [(f"...{number}",) for number in reversed(range(count))]
        expanded[name] = [each for axis in term for each in (axes if axis == _ELLIPSIS else [axis])]
    return expanded


def broadcast_axes(
    terms: Mapping[str, Term], shapes: Mapping[str, Shape | None]
) -> dict[str, list[int]]:
    """Returns the axes of a and of b that are under an ellipsis and broadcast from size 1."""
    sizes = {name: dict(zip(terms[name], shapes[name] or (), strict=False)) for name in "ab"}
    return {
        name: [
            position
            for position, (axis, size) in enumerate(sizes[name].items())
            if axis[0].startswith("...") and size == 1 != sizes[other].get(axis, 1)
        ]
        for name, other in ("ab", "ba")
    }


@dataclasses.dataclass
class _Sizes:
    """The size of each index, and the array that gave it."""

    subscripts: str
    found: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    def note(self, index: str, size: int, source: str) -> None:
        known, where = self.found.setdefault(index, (size, source))
        if known != size:
            shown = "an axis under '...'" if index.startswith("...") else f"index {index!r}"
            raise ValueError(
                f"In subscripts={self.subscripts!r}, {shown} has size {known} in {where} and "
                f"{size} in {source}; make them equal."
            )
        if symbolic.surely_above(size, INDEX_LIMIT):
            raise ValueError(f"{source} has an axis too long for 32-bit indices; split it.")

    def of(self, index: str, fix: str) -> int:
        if index not in self.found:
            raise ValueError(
                f"In subscripts={self.subscripts!r}, no array gives the size of index {index!r}; "
                f"{fix}."
            )
        return self.found[index][0]


def build_sum(
    subscripts: str,
    terms: Mapping[str, Term],
    shapes: Mapping[str, Shape | None],
    mirrored: Mapping[str, object],
    **window_options: object,
) -> Sum:
    """Returns the `Sum` of parsed subscripts. If a or b is absent, it has only the output."""
    output = tuple(_indices(terms["c"]))
    summed = [i for i in dict.fromkeys(_indices(terms["a"] + terms["b"])) if i not in output]
    sizes = _Sizes(subscripts)
    for name in "ab":
        for axis, size in zip(terms[name], shapes[name] or (), strict=False):
            if len(axis) == 1:
                sizes.note(axis[0], size, f"{name}, of shape {shapes[name]},")
    rules: list[Rule] = [*_mirrors(terms, mirrored, summed, sizes)]
    flipped = {rule.name for rule in rules}

    def label(name: str, axis: Sequence[str]) -> str:
        own = f"{name}[{'+'.join(axis)}]"
        return own if len(axis) > 1 or own in flipped else axis[0]

    windows = [(name, i, axis) for name in "ab" for i, axis in enumerate(terms[name]) if axis[1:]]
    options = _window_options(subscripts, len(windows), window_options)
    is_whole = None not in (shapes["a"], shapes["b"])
    for (name, position, axis), option in zip(windows, options, strict=True):
        free, tap = sorted(axis, key=summed.__contains__)
        if free in summed or tap not in summed:
            raise ValueError(
                f"subscripts={subscripts!r} has the window ({'+'.join(axis)}); make one of its "
                "indices an output index, and leave the other to be summed."
            )
        if is_whole:
            size = (shapes[name] or ())[position]
            taps = sizes.of(tap, "make it a plain axis of the other operand")
            (geometry,) = build_axes(
                [size], [taps], padding_mode="zeros", **option, array=name, first_axis=position
            )
            sizes.note(free, geometry.out, f"the window ({'+'.join(axis)}) of {name}")
            rules.append(Window(label(name, axis), size, (free, label(name, [tap])), geometry))
    if not is_whole:
        for index, size in zip(output, shapes["c"] or (), strict=False):
            sizes.note(index, size, "c")
        return Sum(
            tuple((i, sizes.of(i, "pass c, or both a and b")) for i in output), (), (), output
        )
    loops = tuple((index, sizes.found[index][0]) for index in (*output, *summed))
    a, b = (tuple(label(name, axis) for axis in terms[name]) for name in "ab")
    return Sum(loops, a, b, output, tuple(rules))


def _mirrors(
    terms: Mapping[str, Term], mirrored: Mapping[str, object], summed: Sequence[str], sizes: _Sizes
) -> list[Mirror]:
    rules = []
    for name, indices in mirrored.items():
        valid = [index for index in _indices(terms[name]) if index in summed and len(index) == 1]
        if not isinstance(indices, str) or len({*indices} & {*valid}) != len(indices):
            raise ValueError(
                f"mirror_{name}={indices!r}; pass a string of {name}'s summed indices, each at "
                f"most once. It has {''.join(valid)!r}."
            )
        rules += [
            Mirror(f"{name}[{index}]", sizes.found[index][0], (index,))
            for index in indices
            if index in sizes.found
        ]
    return rules


def _window_options(
    subscripts: str, count: int, options: Mapping[str, object]
) -> list[dict[str, Any]]:
    """Returns one set of `build_axes` arguments for each window."""
    if count == 1:
        return [dict(options)]
    columns = {}
    for name, value in options.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if count == 0 and value not in ((0, "valid") if name == "padding" else (1,)):
            raise ValueError(
                f"{name}={value!r} is for windows, and subscripts={subscripts!r} has none; write "
                "one as in 'n(h+r)c,rco->nho'."
            )
        if name == "padding" and isinstance(value, str) and value == "causal":
            value = ["causal", *["same"] * (count - 1)]
        columns[name] = checks.per_axis(name, value, count, "windows")
    return [{name: [values[i]] for name, values in columns.items()} for i in range(count)]
