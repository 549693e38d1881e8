"""A stream's next history. After one step of a depthwise layer, a CPU updates it in place.

XLA would copy the whole history first, as it cannot shift an array within its own memory.
"""

import functools

import jax
from jax.core import ShapedArray

from jaxconv.cpu import conv as cpu
from jaxconv.cpu.decode import history as kernel
from jaxconv.dispatch.request import Request
from jaxconv.dispatch.target import target_for
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.quantized import stream as quantized
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.rules import mapped, transposition
from jaxconv.sharding import signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec import stream
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.xla import history as histories

_after = mapped.straight_through(histories.after)


def next_history(
    operands: Operands, y: jax.Array, spec: ConvSpec, implementation: object
) -> jax.Array | Quantized:
    """Returns the history for the chunk after this one, whose output is y."""
    if isinstance(operands.x, Quantized):
        return quantized.moved(
            lambda *each: _after(*jax.tree.leaves(each), stream=spec), operands.x, operands.history
        )
    geometry, inputs = spec.geometry, jax.tree.leaves((operands.x, operands.history))
    is_decode = (
        spec.has_history
        and not geometry.is_symbolic
        and geometry.x_shape[1] == 1 < spec.history_length == stream.next_history_length(spec)
        and geometry.groups == geometry.in_channels > 1
    )
    # On a mesh, taking y as an operand would give the history y's sharding.
    if is_decode and implementation in (None, "cpu") and placement.mesh_of(jax.typeof(y)).empty:
        return shift_p.bind(*inputs, y, spec=spec)
    return _after(*inputs, stream=spec)


def _signature(spec: ConvSpec) -> signature.Signature:
    whole = signature.of_conv(spec)
    return signature.Signature(
        (*[whole.operands[0]] * 2, whole.results[0]), whole.operands[:1], whole.groups
    )


def _compute(
    x: jax.Array,
    history: jax.Array,
    y: jax.Array,
    *,
    spec: ConvSpec,
    request: Request,
    platform: str,
) -> jax.Array:
    if history.size and cpu.has_kernels(target_for(platform, None, request.why_portable)):
        return kernel.shifted(history, x, y, spec.time_axis)
    return histories.after(x, history, stream=spec)


def _abstract_eval(*types: ShapedArray, spec: ConvSpec) -> primitive.Typed:
    return types[1].update(weak_type=False), frozenset()


def _jvp(primals: Arrays, tangents: Arrays, *, spec: ConvSpec) -> primitive.WithTangents:
    return primitive.jvp_of(functools.partial(_after, stream=spec), primals[:2], tangents[:2])


def _batch(arrays: Arrays, dims: BatchDims, *, spec: ConvSpec) -> primitive.Batched:
    return jax.vmap(lambda x, history, _: _after(x, history, stream=spec), tuple(dims))(*arrays), 0


shift_p = primitive.define(
    "jaxconv_shift_history",
    _compute,
    lambda spec, request: Sharded(_signature(spec), None),
    _abstract_eval,
    _jvp,
    _batch,
)
transposition.register(shift_p, lambda *_, **__: None)
