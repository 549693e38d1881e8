"""The tables of implementations that dispatch, `explain`, sweeps and tests all read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.cpu import conv as cpu
from jaxconv.pallas import choice
from jaxconv.pallas import conv as pallas
from jaxconv.pallas import gradients as pallas_gradients
from jaxconv.pallas import norm as pallas_norm
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import Target
from jaxconv.sums import conv as sums
from jaxconv.xla import forward, history, norm, strategies
from jaxconv.xla.method import Strategy
from jaxconv.xla.weight_gradient import weight_gradient

type Gradient = Callable[[jax.Array, jax.Array, ConvSpec, Target], jax.Array]


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a convolution.

    Attributes:
      why_unsupported: Returns why it cannot run a spec on a target, or None if it can.
      why_not_default: Returns why `implementation=None` passes it over, or None where it is the
        best choice. Its last argument says whether the pass is backward.
      why_default: What makes it the best choice, where it is.
      plan: Returns how it would run, with the least workspace if the limit cannot be met.
      forward: Computes the results, epilogue included.
      sums: Computes the bare sums of a tangent or a cotangent, in whatever types it has.
      weight_gradient: Computes it from x and the cotangent of the sums.
      input_gradient: Computes it from that cotangent and w. An implementation that has one also
        runs transposed convolutions, and takes either weight layout in every pass. For the rest,
        dispatch builds all three from their ordinary convolutions.
    """

    why_unsupported: Callable[[ConvSpec, Target], str | None]
    why_not_default: Callable[[ConvSpec, Target, bool], str | None]
    why_default: str
    plan: Callable[[ConvSpec, Target], Plan]
    forward: Callable[[Operands, ConvSpec, Target], list[jax.Array]]
    sums: Callable[[Operands, ConvSpec, Target], list[jax.Array]]
    weight_gradient: Gradient
    input_gradient: Gradient | None = None


_RUNS_EVERYWHERE = "it is the fastest of those that can run this call"


def _pure_jax(strategy: Strategy, why_not_default: str | None) -> Implementation:
    """Where the result has only one right value, they all compute it in the same way."""

    def plan(spec: ConvSpec, target: Target) -> Plan:
        if spec.has_history:
            return history.plan(spec, functools.partial(plan, target=target))
        if sums.is_needed(spec):
            return sums.plan(spec, target.platform)
        return forward.plan(spec, target.platform, strategy)

    def run(operands: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
        if spec.has_history:
            operands, spec = history.join(operands, spec)
        if sums.is_needed(spec):
            return sums.conv(operands, spec, target.platform)
        return forward.conv(operands, spec, target.platform, strategy)

    def of_weights(x: jax.Array, g: jax.Array, spec: ConvSpec, target: Target) -> jax.Array:
        return weight_gradient(x, g, spec, target.platform, strategy)

    return Implementation(
        lambda *_: None, lambda *_: why_not_default, _RUNS_EVERYWHERE, plan, run, run, of_weights
    )


def _kernel_weight_gradient(*arguments: Any) -> jax.Array:
    """The kernel has no form without aliasing."""
    if choice.may_alias():
        return pallas_gradients.weight_gradient(*arguments)
    return IMPLEMENTATIONS["xla"].weight_gradient(*arguments)


# The default is the last row that has no reason against it.
IMPLEMENTATIONS = {
    "reference": _pure_jax(strategies.REFERENCE, "it is kept plain, for checking the others"),
    "im2col": _pure_jax(strategies.IM2COL, "'xla' uses a patch matrix where that is faster"),
    "xla": _pure_jax(strategies.TUNED, None),
    "cpu": Implementation(
        cpu.why_unsupported,
        cpu.why_not_default,
        cpu.IS_FASTER,
        cpu.plan,
        cpu.conv,
        cpu.conv,
        cpu.weight_gradient_of,
        cpu.input_gradient,
    ),
    "pallas": Implementation(
        pallas.why_unsupported,
        pallas.why_not_default,
        choice.IS_RECORDED,
        pallas.plan,
        pallas.conv,
        pallas_gradients.sums,
        _kernel_weight_gradient,
    ),
}


@dataclasses.dataclass(frozen=True)
class NormImplementation:
    """One way to run `rms_norm`. `run` takes x and gamma.

    `backward` also takes the result's cotangent. Without one, JAX derives it. The other fields
    are as in `Implementation`.
    """

    run: Callable[[jax.Array, jax.Array, RmsNormSpec, Target], jax.Array]
    why_not_default: Callable[[RmsNormSpec, Target, bool], str | None] = lambda *_: None
    why_unsupported: Callable[[RmsNormSpec, Target], str | None] = lambda *_: None
    backward: Callable[..., list[jax.Array]] | None = None


NORM_IMPLEMENTATIONS = {
    "reference": NormImplementation(lambda x, gamma, spec, _: norm.plain(x, gamma, spec)),
    "xla": NormImplementation(lambda x, gamma, spec, at: norm.tuned(x, gamma, spec, at.platform)),
    "pallas": NormImplementation(
        pallas_norm.rms_norm,
        choice.why_not_recorded,
        pallas_norm.why_unsupported,
        pallas_norm.backward,
    ),
}
