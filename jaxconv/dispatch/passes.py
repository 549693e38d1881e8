"""Plans and runs each pass of a convolution, and supplies those that a back end lacks."""

import dataclasses

import jax
from jax import lax

from jaxconv.dispatch.implementations import Forward, Implementation
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import Layout, inverse
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import Target
from jaxconv.sums import conv as sums
from jaxconv.xla import history, input_gradient, storage, transposed, untiled, workspace


def _runs_whole(chosen: Implementation, spec: ConvSpec) -> bool:
    """Returns whether the back end's own forward pass takes the call as it is."""
    if chosen.input_gradient and (spec.numerics.accumulator == "int32" or not sums.is_needed(spec)):
        return not spec.is_circular_transposed
    return not spec.is_transposed


def _limit_left(spec: ConvSpec) -> int | None:
    limit = spec.workspace_limit
    return None if limit is None else max(limit - spec.reserved_bytes, 0)


def plan(chosen: Implementation, spec: ConvSpec, target: Target) -> Plan:
    """Returns the plan of the forward pass. Raises ValueError if it exceeds the workspace limit."""
    if spec.is_empty_chunk:
        return Plan("nothing", spec.geometry.y_shape, 0)
    if _runs_whole(chosen, spec):
        return chosen.plan(spec, target).within(spec.workspace_limit)
    if spec.has_history:
        joined = plan(chosen, history.joined_spec(spec), target)
        return dataclasses.replace(joined, extra_passes=(history.PASS, *joined.extra_passes))
    adjoint = transposed.adjoint_spec(spec.with_batch(max(spec.geometry.batch, 1)), target.platform)
    zero_padded = input_gradient.with_zero_padding(adjoint)
    if sums.is_needed(spec):
        plans = [
            sums.plan_input_gradient(spec.x_dtype, adjoint, target.platform, chosen.portable_kernel)
        ]
    elif chosen.input_gradient:
        axes = zero_padded.geometry.axes
        unwrapped = spec.without_epilogue().replace(
            geometry=spec.geometry.replace(axes=axes), workspace_limit=_limit_left(adjoint)
        )
        own = chosen.plan(unwrapped, target)
        needed = own.workspace_bytes + adjoint.reserved_bytes
        plans = [dataclasses.replace(own, workspace_bytes=needed)]
    elif method := chosen.backward_data(zero_padded, spec.x_dtype, target):
        geometry, arithmetic = zero_padded.geometry, str(method.arithmetic)
        needed = workspace.tile_bytes(geometry, geometry.y_shape, method) + adjoint.reserved_bytes
        return Plan(method.lowering.name, spec.geometry.y_shape, needed, arithmetic=arithmetic)
    else:
        phases = input_gradient.phase_specs(zero_padded, spec.x_dtype)
        plans = [chosen.plan(phase, target) for phase in phases]
    return transposed.plan(plans, spec, adjoint).within(spec.workspace_limit)


def forward(
    chosen: Implementation, operands: Operands, spec: ConvSpec, target: Target
) -> list[jax.Array]:
    """Returns the results of a convolution or a transposed one, epilogue included."""
    if _runs_whole(chosen, spec):
        return chosen.forward(operands, spec, target)
    if spec.has_history:
        operands, spec = history.join(operands, spec), history.joined_spec(spec)
    adjoint = transposed.adjoint_spec(spec, target.platform)
    w = storage.read(lambda w, _: transposed.adjoint_weights(w, spec), operands.w, None)
    if sums.is_needed(spec):
        total = sums.input_gradient(operands.x, w, adjoint, target.platform, chosen.portable_kernel)
    else:
        total = _input_gradient(chosen, chosen.forward, operands.x, w, adjoint, target)
    return transposed.finish(total, operands, spec, target.platform)


def bilinear(
    chosen: Implementation, produce: str, a: jax.Array, b: jax.Array, spec: ConvSpec, target: Target
) -> jax.Array:
    """Returns the sums "y" from x and w, the gradient "x" from y and w, or "w" from x and y."""
    if chosen.input_gradient is None and spec.weight_layout is not Layout.CHANNELS_LAST:
        order = spec.weight_layout.weight_axes(a.ndim)
        last = spec.replace(weight_layout=Layout.CHANNELS_LAST)
        if produce == "w":
            return bilinear(chosen, produce, a, b, last, target).transpose(inverse(order))
        return bilinear(chosen, produce, a, b.transpose(order), last, target)
    if produce == "y":
        return chosen.sums(Operands(a, b), spec, target)[0]
    if produce == "w":
        return chosen.weight_gradient(a, b, spec, target)
    return _input_gradient(chosen, chosen.sums, a, b, spec, target)


def _input_gradient(
    chosen: Implementation,
    convolve: Forward,
    g: jax.Array,
    w: jax.Array,
    spec: ConvSpec,
    target: Target,
) -> jax.Array:
    zero_padded = input_gradient.with_zero_padding(spec)
    if chosen.input_gradient:
        gradient = chosen.input_gradient(
            g, w, zero_padded.replace(workspace_limit=_limit_left(spec)), target
        )
    elif method := chosen.backward_data(zero_padded, g.dtype.name, target):
        gradient = untiled.input_gradient(g, w, zero_padded, method)
    else:
        gradient = _by_phase(convolve, g, w, zero_padded, target)
    return input_gradient.fold_padding(gradient, spec)


def _by_phase(
    convolve: Forward, g: jax.Array, w: jax.Array, spec: ConvSpec, target: Target
) -> jax.Array:
    """Returns the gradient of zero-padded x, from one convolution for each phase of the stride."""
    g, parts = input_gradient.arrange_cotangent(g, spec), []
    for phase in input_gradient.phases(spec, g.dtype.name):
        (part,) = convolve(Operands(g, phase.weights(w)), phase.spec, target)
        if spec.workspace_limit is not None:  # One at a time, so that they share a workspace.
            part, g, w = lax.optimization_barrier((part, g, w))
        parts.append(part)
    return input_gradient.interleave(parts, spec)
