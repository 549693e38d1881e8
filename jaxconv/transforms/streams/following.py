"""Builds a function's graph from its jaxprs at two lengths. The axis whose size differs is time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, Var

from jaxconv.transforms import control_flow, rewriter
from jaxconv.transforms.streams import calls, moves, pointwise, resizing, windows
from jaxconv.transforms.streams.equation import (
    Context,
    Equation,
    NotStreamableError,
    Operand,
    RefusedError,
)
from jaxconv.transforms.streams.graph import Constant, Node, Value
from jaxconv.transforms.streams.resizing import DependsOnLengthError, Pair

type Rule = Callable[[Equation], Sequence[Node | Operand]]

_POOLS = ("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum")
# An equation with no rule here must be in one of the tables of `pointwise`.
RULES: dict[str, Rule] = {
    "concatenate": moves.concatenate,
    "dynamic_slice": moves.dynamic_slice,
    "gather": moves.gather,
    "iota": moves.iota,
    "pad": moves.pad,
    "reshape": moves.reshape,
    "slice": moves.slice_,
    "split": moves.split,
    "conv_general_dilated": windows.lax_conv,
    "jaxconv_conv": windows.conv,
    **dict.fromkeys(_POOLS, windows.pool),
    "cond": calls.cond,
    "scan": calls.scan,
    "jaxconv_mapped": calls.mapped,
    "jaxconv_scaled_conv": calls.scaled_conv,
    **dict.fromkeys(control_flow.CUSTOM_DERIVATIVES, calls.custom_derivative),
}
_ALWAYS_INLINED: dict[str, Rule] = {
    "jaxconv_portable": calls.portable,
    **dict.fromkeys(resizing.CALLS, calls.call),
}


def _constant(arrays: Pair[Any], own_type: Any, is_literal: bool) -> Operand:
    is_traced = any(isinstance(each, jax.core.Tracer) for each in arrays)
    concrete = None if is_traced else arrays.__getitem__
    if not resizing.are_equal(arrays):
        reason = "it reads a number or an array that is different at each length of the signal"
        return Operand(NotStreamableError(reason), concrete)
    if is_literal:
        return Operand(Value(type=own_type, compute=lambda _: arrays[:1]), concrete)
    return Operand(Constant(type=own_type, array=arrays[0]), concrete)


def follow(jaxprs: Pair[Jaxpr], inputs: Sequence[Operand], context: Context) -> list[Operand]:
    """Returns the results of the same function's jaxprs at two lengths."""
    first, second = jaxprs
    if not resizing.have_same_primitives(jaxprs):
        raise NotStreamableError("it has other operations at each length of the signal")
    arrays = zip(first.consts, second.consts, strict=True)
    constants = [
        _constant(a, var.aval, False) for a, var in zip(arrays, first.constvars, strict=True)
    ]
    known = dict(zip((*first.constvars, *first.invars), (*constants, *inputs), strict=True))

    def read(atom: Var | Literal, other: Any) -> Operand:
        if isinstance(atom, Literal):
            return _constant([atom.val, getattr(other, "val", None)], atom.aval, True)
        return known[atom]

    for pair in zip(first.eqns, second.eqns, strict=True):
        operands = list(map(read, pair[0].invars, pair[1].invars))
        known.update(zip(pair[0].outvars, _results(Equation(pair, operands, context)), strict=True))
    return list(map(read, first.outvars, second.outvars))


def _results(equation: Equation) -> list[Operand]:
    found: Sequence[Node | Operand | NotStreamableError]
    try:
        found = _rule_for(equation)(equation)
    except (NotStreamableError, DependsOnLengthError) as error:
        refusal = error if isinstance(error, RefusedError) else RefusedError(equation, error)
        found = [refusal] * len(equation.result_types)

    @functools.cache
    def computed(trace: int) -> Any:
        with jax.ensure_compile_time_eval():
            operands = (each.concrete(trace) for each in equation.operands if each.concrete)
            return rewriter.bind(equation.pair[trace], *operands)

    def operand(i: int, node: Node | NotStreamableError) -> Operand:
        is_constant = all(each.concrete for each in equation.operands)
        return Operand(node, (lambda trace: computed(trace)[i]) if is_constant else None)

    return [each if isinstance(each, Operand) else operand(i, each) for i, each in enumerate(found)]


def _rule_for(equation: Equation) -> Rule:
    results = equation.result_types
    if equation.name in _ALWAYS_INLINED:
        return _ALWAYS_INLINED[equation.name]
    rule = RULES.get(equation.name, pointwise.checked)
    is_window = rule in (windows.lax_conv, windows.pool)
    if len(results) == 1 and 0 in getattr(results[0], "shape", ()) and not is_window:
        return moves.empty
    has_time = any(map(equation.sizes, range(len(results))))
    if not has_time and all(isinstance(each.found, Value) for each in equation.operands):
        return Equation.values
    if equation.params.get("spec") and equation.params["spec"].numerics.rounding == "stochastic":
        raise NotStreamableError("stochastic rounding numbers the elements of the whole result")
    return rule
