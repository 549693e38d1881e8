"""Finds a problem's sizes from the shapes of its arrays."""

import math
from collections.abc import Mapping

from jaxconv.check import orders
from jaxconv.check.problems.base import Keywords, Problem
from jaxconv.check.problems.contraction import ContractionProblem
from jaxconv.check.problems.conv_transpose import TransposedProblem
from jaxconv.check.problems.im2col import Im2colProblem
from jaxconv.check.problems.norms import NormProblem
from jaxconv.spec import checks
from jaxconv.spec.layout import Layout, parse_layout

type Shapes = Mapping[str, list[int]]


def with_sizes(kind: type[Problem], shapes: Shapes, keys: Keywords) -> Keywords:
    """Returns `keys`, with any sizes that they lack and the shapes give."""
    if kind is ContractionProblem:
        if not shapes.keys() >= {"a", "b"}:
            return keys
        if "subscripts" not in keys:
            raise ValueError("a contraction needs its indices; pass --subscripts='ik,kj->ij'.")
        return {"a_shape": shapes["a"], "b_shape": shapes["b"]} | keys
    if {"residual", "y"} <= shapes.keys() and "y_order" not in keys:
        is_repeated = math.prod(shapes["residual"]) < math.prod(shapes["y"])
        keys = {"residual_shape": shapes["residual"]} | keys if is_repeated else keys
    if "size" in keys:
        return keys
    if issubclass(kind, NormProblem) and "x" in shapes:
        x = [1] * (2 - len(shapes["x"])) + shapes["x"]
        batch, *size, channels = (x[axis] for axis in _layout(keys).data_axes(len(x)))
        return {"batch": batch, "size": size, "channels": channels} | keys
    if kind is Im2colProblem and "x" in shapes:
        return _data_sizes("x", shapes["x"], keys) | keys
    if shapes.keys() >= {"x", "w"}:
        return (
            _conv_sizes(shapes["x"], shapes["w"], issubclass(kind, TransposedProblem), keys) | keys
        )
    if keys.get("gradient") == "bias" and "y" in shapes and "kernel" not in keys:
        sizes = _data_sizes("y", shapes["y"], keys)  # Any layer with this output will do.
        plain = {"out_channels": sizes["in_channels"], "kernel": 1, "stride": 1, "padding": 0}
        return keys | sizes | plain | ({"output_padding": 0} if "output_padding" in keys else {})
    return keys


def _layout(keys: Keywords) -> Layout:
    return parse_layout(keys.get("layout", "channels_last"))


def _by_axis(name: str, shape: list[int], keys: Keywords, usual: str = "") -> dict[str, int]:
    if not 3 <= len(shape) <= 5:
        raise ValueError(
            f"{name} is {shape}; it needs a batch, channels and 1 to 3 spatial axes, or :shape=."
        )
    usual = usual or orders.of_layout(_layout(keys), len(shape) - 2)[name]
    order = orders.parse(f"{name}_order", keys.get(f"{name}_order", usual), usual)
    return dict(zip(order, shape, strict=True))


def _data_sizes(name: str, shape: list[int], keys: Keywords) -> Keywords:
    sizes = _by_axis(name, shape, keys)
    size = [sizes[axis] for axis in "dhw" if axis in sizes]
    return {"batch": sizes["n"], "in_channels": sizes["c"], "size": size}


def _conv_sizes(x: list[int], w: list[int], is_transposed: bool, keys: Keywords) -> Keywords:
    if len(x) != len(w) or not 3 <= len(x) <= 5:
        raise ValueError(f"x is {x} and w is {w}; each needs the same 3 to 5 axes, or :shape=.")
    usual = orders.of_layout(_layout(keys), len(w) - 2)["w"]
    is_swapped = is_transposed and "oi" in usual  # Then w has every input, and a group's outputs.
    of_x, of_w = (
        _by_axis("x", x, keys),
        _by_axis("w", w, keys, "io" + usual[2:] if is_swapped else ""),
    )
    groups = checks.integer("groups", keys.get("groups", 1), least=1)
    if of_x["c"] != of_w["i"] * (1 if is_swapped else groups):
        raise ValueError(
            f"x, {x} as {''.join(of_x)}, has {of_x['c']} channels, but w, {w} as {''.join(of_w)}, "
            f"takes {of_w['i']}; check --layout, --groups and --w_order."
        )
    return _data_sizes("x", x, keys) | {
        "out_channels": of_w["o"] * (groups if is_swapped else 1),
        "kernel": [of_w[axis] for axis in "dhw" if axis in of_w],
    }
