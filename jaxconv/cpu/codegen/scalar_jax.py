"""Applies a JAX function of scalars to IR vectors, lane by lane.

This lets the kernels use the same roundings and activations as the other back ends.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxconv.cpu.codegen import elementary
from jaxconv.cpu.codegen.ir import Element, Function, Type, Value, select

_ELEMENTS: dict[str, Element] = {"float32": "float", "int32": "i32", "uint32": "i32", "bool": "i1"}
_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ -1,
    "neg": lambda x: x * -1,
    "shift_left": operator.lshift,
    "shift_right_logical": operator.rshift,
    "shift_right_arithmetic": lambda x, count: x.binary("ashr", count),
    "eq": Value.equals,
    "ne": Value.differs,
    "select_n": lambda which, if_false, if_true: select(which, if_true, if_false),
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "logistic": elementary.logistic,
    "erf": elementary.erf,
    "tanh": elementary.tanh,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "exp": elementary.exp,
}


def _primitive(equation: Any, values: Sequence[Value]) -> Value:
    name, first = equation.primitive.name, values[0]
    if name in _OPERATIONS:
        return _OPERATIONS[name](*values)
    kind, result = equation.invars[0].aval.dtype.kind, equation.outvars[0].aval.dtype
    prefix = {"f": "o", "i": "s", "u": "u", "b": "u"}[kind]
    if name in ("lt", "le", "gt", "ge"):
        return first.compare(prefix + name, values[1])
    if name in ("min", "max"):
        return first.intrinsic(f"{name}imum" if kind == "f" else prefix + name, values[1])
    if name == "abs" and kind == "f":
        return first.intrinsic("fabs")
    element = _ELEMENTS.get(result.name)
    if name == "bitcast_convert_type" and element:
        return first.cast("bitcast", element)
    if name == "convert_element_type" and element == first.type.element:
        return first
    if name == "convert_element_type" and kind == "i" and element == "float":
        return first.cast("sitofp", element)
    if name == "convert_element_type" and kind == "f" and result == np.int32:
        return first.cast("fptosi", "i32")
    raise NotImplementedError(f"the kernels have no rule for JAX's {name!r} with a {result} result")


def _constant(f: Function, number: jax.typing.ArrayLike, dtype: np.dtype, lanes: int) -> Value:
    scalar, wanted = np.asarray(number).astype(dtype), Type(_ELEMENTS[dtype.name], lanes)
    if dtype.kind == "b":
        return f.typed(int(scalar), wanted)
    return f.typed(int(scalar.view(np.int32)), wanted.of("i32")).cast("bitcast", wanted)


def _evaluate(closed: Any, arguments: Sequence[Value], f: Function, lanes: int) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, number in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = _constant(f, number, variable.aval.dtype, lanes)

    def read(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return (
            _constant(f, atom.val, dtype, lanes) if isinstance(atom, core.Literal) else known[atom]
        )

    for equation in jaxpr.eqns:
        values = list(map(read, equation.invars))
        if inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            results = _evaluate(inner, values, f, lanes)
        else:
            results = [_primitive(equation, values)]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


@functools.lru_cache(maxsize=256)
def _traced(function: Callable[..., jax.Array], dtypes: tuple[str, ...], **static: object) -> Any:
    scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in dtypes)
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(functools.partial(function, **static))(*scalars)


def apply(function: Callable[..., jax.Array], *values: Value, **static: object) -> Value:
    """Returns `function(*values, **static)`, where each value is float32 or uint32."""
    dtypes = tuple("float32" if each.type.is_float else "uint32" for each in values)
    traced = _traced(function, dtypes, **static)
    return _evaluate(traced, values, values[0].function, values[0].type.lanes)[0]
