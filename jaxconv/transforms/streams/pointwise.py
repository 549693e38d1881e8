"""Equations that treat each step of a signal alike and apart, and the axes that each one mixes."""

from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

import numpy as np

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.spec.conv import ConvSpec
from jaxconv.transforms.streams import resizing
from jaxconv.transforms.streams.equation import MIXES_TIME, Equation, NotStreamableError
from jaxconv.transforms.streams.graph import Kind, Node, Reach, Signal, Value
from jaxconv.transforms.streams.run import Run

type Shapes = list[tuple[int, ...]]

# The names of primitives, by the parameter that lists the axes which they mix.
_ALONG = {
    None: """
        abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
        bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type
        copy cos cosh device_put digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt
        igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to
        max min mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or
        polygamma population_count pow real reduce_precision regularized_incomplete_beta rem reshard
        round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
        shift_right_logical sign sin sinh sqrt square squeeze stack stage stop_gradient sub tan tanh
        transpose xor zeta jaxconv_add jaxconv_convert jaxconv_multiply jaxconv_two_copies
        jaxconv_in_float64
    """,
    "axes": """
        argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    """,
    "axis": "cumlogsumexp cummax cummin cumprod cumsum split top_k unstack",
    "dimension": "concatenate sort",
    "dimensions": "reduce rev",
}
_PARAMETERS = {name: parameter for parameter, names in _ALONG.items() for name in names.split()}


def _differing(first: tuple[int, ...], second: tuple[int, ...]) -> set[int]:
    return {axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b}


def _gather(i: int, shapes: Shapes, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> set[int]:
    if i == 1:
        return {len(shapes[1]) - 1}
    cut = _differing(shapes[0], slice_sizes) - {*dimension_numbers.operand_batching_dims}
    return cut | {*dimension_numbers.start_index_map}


def _scatter(i: int, shapes: Shapes, dimension_numbers: Any, **_: Any) -> set[int]:
    numbers = dimension_numbers
    if i == 0:
        return {*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims}
    return {*range(len(shapes[i]))} - {*(numbers.update_window_dims if i == 2 else ())}


def _lax_conv(i: int, shapes: Shapes, dimension_numbers: Any, **params: Any) -> set[int]:
    is_batch_free = i == 0 and params["batch_group_count"] == 1
    return {*range(len(shapes[i]))} - {dimension_numbers.lhs_spec[0] if is_batch_free else None}


def _conv(i: int, shapes: Shapes, spec: ConvSpec, **_: Any) -> range:
    return range(spec.operand_names[i] in ("x", "history", "residual"), len(shapes[i]))


def _contract(i: int, shapes: Shapes, names: Any, spec: Any, **_: Any) -> Collection[int]:
    labels = getattr(spec.sum, names[i], spec.sum.y)
    sliding = {label for rule in spec.sum.rules for label in rule.inputs}
    free = set() if spec.every else {*spec.sum.y} - sliding
    return [axis for axis, label in enumerate(labels) if label not in free]


# Each takes an operand's number, the shapes of all, and the parameters.
_MIXED_AXES: dict[str, Callable[..., Collection[int]]] = {
    "conv_general_dilated": _lax_conv,
    "dot_general": lambda i, _, dimension_numbers, **__: dimension_numbers[0][i],
    "dynamic_slice": lambda _, shapes, slice_sizes: _differing(shapes[0], slice_sizes),
    "dynamic_update_slice": lambda _, shapes: _differing(*shapes[:2]),
    "fft": lambda _, s, fft_lengths, **__: range(len(s[0]) - len(fft_lengths), len(s[0])),
    "gather": _gather,
    "jaxconv_contract": _contract,
    "jaxconv_conv": _conv,
    "jaxconv_norm": lambda i, _, spec, **__: [0] if i else [spec.channel_axis, *spec.norm.axes],
    "tile": lambda _, __, reps: [axis for axis, count in enumerate(reps) if count != 1],
    **dict.fromkeys(
        ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul"), _scatter
    ),
}


def mixes_time(equation: Equation, operand: int) -> bool:
    """Returns whether the equation works along the time axis of an operand that is a signal."""
    name, params, node = equation.name, equation.params, equation.operands[operand].node
    if not isinstance(node, Signal):
        return False
    if name in _PARAMETERS:
        return node.axis in np.ravel(params.get(_PARAMETERS[name] or "", ())) % node.type.ndim
    if name not in _MIXED_AXES:
        raise NotStreamableError("jaxconv has no rule for streaming it")
    shapes: Any = [getattr(each.aval, "shape", ()) for each in equation.pair[0].invars]
    return node.axis in _MIXED_AXES[name](operand, shapes, **params)


def checked(equation: Equation) -> list[Node]:
    """Returns the nodes of an equation that has no rule of its own, unless it mixes steps."""
    if any(mixes_time(equation, i) for i in range(len(equation.operands))):
        raise NotStreamableError(MIXES_TIME)
    resizing.between(equation.params, equation.pair[1].params, Fraction(0))  # Fails now if it will.
    return nodes(equation)


def nodes(equation: Equation) -> list[Node]:
    """Returns the nodes of an equation that is known to keep steps apart."""
    operands = equation.nodes
    signals = [each for each in operands if isinstance(each, Signal)]
    if not signals and equation.name not in ("broadcast_in_dim", "iota"):
        raise NotStreamableError("it makes an array as long as the whole signal")
    model = min(signals, key=lambda each: each.is_uniform, default=None)
    rate, reaches = model and model.rate, {}
    for each in signals:
        assert model is not None
        # A uniform signal can stand for one whose axis runs through time several times.
        folds = each.rate // model.rate if each.is_uniform else 1
        if (each.rate, each.extra) != (folds * model.rate, folds * model.extra):
            raise NotStreamableError("its operands have time in different orders")
        reaches[each] = Reach(span=folds, stride=folds)

    def compute(run: Run, start: int, stop: int) -> Arrays:
        def read(node: Any) -> Any:
            if node not in reaches:
                return run.value(node)
            return run.window(node, reaches[node].first(start), reaches[node].stop(stop))

        return equation.bind_for(like, stop - start, list(map(read, operands)))

    results = equation.signals(
        Kind.POINTWISE,
        rate=rate,
        compute=compute,
        reads=tuple(reaches.items()),
        values=tuple(each for each in operands if isinstance(each, Value)),
        is_uniform=all(each.is_uniform for each in signals) and equation.name != "reshape",
    )
    like: Any = results[0]
    return results
