"""Rules for every primitive that adds up many values. Each sum is exact, and is rounded once."""

import dataclasses

import jax
import numpy as np
from jax import lax

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.numerics.portable import call
from jaxconv.numerics.portable.double import Double
from jaxconv.numerics.portable.exact_sum import exact_sum
from jaxconv.numerics.portable.machines import Machine
from jaxconv.transforms.portable import moves, ordering
from jaxconv.transforms.portable.step import Rule, Step, is_complex, is_float

_WITHIN_A_DEVICE = ("reduce_sum", "cumsum", "reduce_window_sum", "scatter-add", "scatter-sub")
_ACROSS_DEVICES = ("psum", "psum_invariant", "reduce_scatter")


def _mesh_axes(step: Step) -> tuple[str, ...]:
    if step.name not in _ACROSS_DEVICES:
        return ()
    axes = jax.tree.leaves(step.params.get("axes") or step.params["axis_name"])
    return tuple(axis for axis in axes if not isinstance(axis, int))  # `vmap` leaves numbers.


def _exactly(machine: Machine, *operands: jax.Array, step: Step) -> Arrays:
    arrays = list(operands)
    if step.name == "select_and_scatter_add":  # Its second operand only decides where terms go.
        arrays[1] = ordering.ranks(arrays[1], step.params["select_prim"] is lax.ge_p)
        arrays[1] = arrays[1].astype(np.int64)
    terms = {i: Double.of(each, machine) for i, each in enumerate(arrays) if is_float(each)}
    if step.name == "scatter-sub":
        terms[2], step = -terms[2], dataclasses.replace(step, primitive=lax.scatter_add_p)

    def add_up(*digits: jax.Array) -> jax.Array:
        given = dict(enumerate(arrays)) | dict(zip(terms, digits, strict=True))
        return moves.bind_retyped(step, *given.values())

    dtype = next(each.dtype.name for each in operands)
    total = exact_sum(
        add_up, *terms.values(), mesh_axes=_mesh_axes(step), to_odd=dtype != "float64"
    )
    return [total.to(dtype)]


def _sum(step: Step, *operands: jax.Array) -> jax.Array:
    if not is_complex(operands[0]):
        result = step.results[0].update(dtype=operands[0].dtype)
        return call.call(_exactly, operands, [result], step=step)[0]
    parts = ([part(a) if is_complex(a) else a for a in operands] for part in (lax.real, lax.imag))
    return lax.complex(*(_sum(step, *each) for each in parts))


RULES: dict[str, Rule] = dict.fromkeys(
    (*_WITHIN_A_DEVICE, *_ACROSS_DEVICES, "select_and_scatter_add"), _sum
)
