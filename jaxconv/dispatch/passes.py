"""Plans and runs each pass of a convolution, and supplies those that a back end lacks."""

import functools

import jax

from jaxconv.dispatch import transposed
from jaxconv.dispatch.implementations import Implementation
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import Layout, inverse
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import Target
from jaxconv.xla import input_gradient


def _needs_phases(chosen: Implementation, spec: ConvSpec) -> bool:
    return spec.is_transposed and chosen.input_gradient is None


def plan(chosen: Implementation, spec: ConvSpec, target: Target) -> Plan:
    """Returns the plan of the forward pass. Raises ValueError if it exceeds the workspace limit."""
    if _needs_phases(chosen, spec):
        found = transposed.plan(spec, target.platform, lambda inner: chosen.plan(inner, target))
    else:
        found = chosen.plan(spec, target)
    return found.within(spec.workspace_limit)


def forward(
    chosen: Implementation, operands: Operands, spec: ConvSpec, target: Target
) -> list[jax.Array]:
    if not _needs_phases(chosen, spec):
        return chosen.forward(operands, spec, target)
    return transposed.conv(
        operands, spec, target.platform, lambda each, inner: chosen.forward(each, inner, target)
    )


def bilinear(
    chosen: Implementation, produce: str, a: jax.Array, b: jax.Array, spec: ConvSpec, target: Target
) -> jax.Array:
    """Returns the sums "y" from x and w, the gradient "x" from y and w, or "w" from x and y."""

    def sums(operands: Operands, inner: ConvSpec) -> list[jax.Array]:
        return chosen.sums(operands, inner, target)

    if chosen.input_gradient is None and spec.weight_layout is not Layout.CHANNELS_LAST:
        order = spec.weight_layout.weight_axes(a.ndim)
        last = spec.replace(weight_layout=Layout.CHANNELS_LAST)
        if produce == "w":
            return bilinear(chosen, produce, a, b, last, target).transpose(inverse(order))
        return bilinear(chosen, produce, a, b.transpose(order), last, target)
    if produce == "y":
        return sums(Operands(a, b), spec)[0]
    if produce == "w":
        return chosen.weight_gradient(a, b, spec, target)
    if chosen.input_gradient is None:
        zero_padded = functools.partial(input_gradient.by_phase, a, b, forward=sums)
        return input_gradient.with_padding_folded(zero_padded, spec)
    own = chosen.input_gradient
    return input_gradient.with_padding_folded(lambda inner: own(a, b, inner, target), spec)
