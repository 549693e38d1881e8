"""Steps through a simulated warpgroup's jaxpr in Python.

Compiled, its waits would block the threads of XLA's pool, and so deadlock on a machine with fewer
cores than warpgroups. This needs no compilation either.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxconv import jax_internals


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Sequence[int]) -> Any:
    firsts = np.clip(starts, 0, np.subtract(x.shape, slice_sizes))
    return x[tuple(map(slice, firsts, firsts + slice_sizes))]


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


# What is not here goes to XLA one operation at a time, as does all arithmetic on floats.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "dynamic_slice": _dynamic_slice,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "sub": np.subtract,
}


def _while(values: list[Any], params: dict[str, Any]) -> list[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = values[second:]
    while evaluate(params["cond_jaxpr"], *values[:first], *carry)[0]:
        carry = evaluate(params["body_jaxpr"], *values[first:second], *carry)
    return carry


def _apply(equation: Any, values: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    match primitive.name:
        case "io_callback":
            given = (v.item() if v.ndim == 0 and v.dtype.kind == "i" else v for v in values)
            return jax.tree.leaves(params["callback"](*given))
        case "jit":
            return evaluate(params["jaxpr"], *values)
        case "cond":
            return evaluate(params["branches"][int(values[0])], *values[1:])
        case "while":
            return _while(values, params)
        case "scan":  # A kernel's loops carry all their results.
            fixed = len(values) - len(equation.outvars)
            for _ in range(params["length"]):
                values[fixed:] = evaluate(params["jaxpr"], *values)
            return values[fixed:]
        case name if name in _MOVES:
            return [_MOVES[name](*values, **params)]
        case name if name in _ON_INTEGERS and values[0].dtype.kind in "bi":
            return [_ON_INTEGERS[name](*values)]
    results = jax_internals.bind(primitive, values, params)
    return results if primitive.multiple_results else [results]


def evaluate(closed: Any, *arguments: Any, consts: Any = None) -> list[Any]:
    """Returns a closed jaxpr's results, with `consts` in place of its own if they are given."""
    jaxpr, known = closed.jaxpr, {}

    def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            known[variable] = np.asarray(value, variable.aval.dtype)

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

    write([*jaxpr.constvars, *jaxpr.invars], [*(consts or closed.consts), *arguments])
    for equation in jaxpr.eqns:
        write(equation.outvars, _apply(equation, list(map(read, equation.invars))))
    return list(map(read, jaxpr.outvars))
