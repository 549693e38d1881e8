"""The tables of implementations that dispatch, `explain`, sweeps and tests all read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.ops import transposed
from jaxconv.pallas import conv as pallas
from jaxconv.pallas import norm as pallas_norm
from jaxconv.pallas.target import Target
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.spec.plan import Plan
from jaxconv.sums import conv as sums
from jaxconv.xla import forward, history, norm, strategies
from jaxconv.xla.method import Strategy


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a convolution. Transposed ones are made of its ordinary ones.

    Attributes:
      why_unsupported: Why it cannot run a spec on a target, or None if it can.
      plan_forward: How it would, with the least workspace if the limit cannot be met.
      forward: Does all eight steps.
      gradients: The XLA strategy that computes its tangents and cotangents.
      why_not_default: Why `implementation=None` passes it over.
    """

    why_unsupported: Callable[[ConvSpec, Target], str | None]
    plan_forward: Callable[[ConvSpec, Target], Plan]
    forward: Callable[[Operands, ConvSpec, Target], list[jax.Array]]
    gradients: Strategy
    why_not_default: str | None

    def plan(self, spec: ConvSpec, target: Target) -> Plan:
        """Raises ValueError if the workspace limit cannot be met."""
        if spec.is_transposed:
            plan = transposed.plan(spec, target.platform, lambda s: self.plan_forward(s, target))
        else:
            plan = self.plan_forward(spec, target)
        return plan.within(spec.workspace_limit)

    def run(self, operands: Operands, spec: ConvSpec, target: Target) -> list[jax.Array]:
        if not spec.is_transposed:
            return self.forward(operands, spec, target)
        return transposed.conv(
            operands, spec, target.platform, lambda each, inner: self.forward(each, inner, target)
        )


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

    return Implementation(lambda spec, target: None, plan, run, strategy, why_not_default)


IMPLEMENTATIONS = {
    "reference": _pure_jax(strategies.REFERENCE, "it is kept plain, for checking the others"),
    "im2col": _pure_jax(strategies.IM2COL, "'xla' uses a patch matrix where that is faster"),
    "xla": _pure_jax(strategies.TUNED, None),
    "pallas": Implementation(
        pallas.why_unsupported,
        pallas.plan,
        pallas.conv,
        strategies.TUNED,
        "no record from real hardware shows it right and faster",
    ),
}


@dataclasses.dataclass(frozen=True)
class NormImplementation:
    """One way to run `rms_norm`. `run` takes x and gamma."""

    run: Callable[[jax.Array, jax.Array, RmsNormSpec, Target], jax.Array]
    why_unsupported: Callable[[RmsNormSpec, Target], str | None] = lambda spec, target: None


NORM_IMPLEMENTATIONS = {
    "reference": NormImplementation(lambda x, gamma, spec, _: norm.plain(x, gamma, spec)),
    "xla": NormImplementation(lambda x, gamma, spec, at: norm.tuned(x, gamma, spec, at.platform)),
    "pallas": NormImplementation(pallas_norm.rms_norm, pallas_norm.why_unsupported),
}
DEFAULT = "xla"


def implementation_name(requested: Any, table: dict[str, Any] = IMPLEMENTATIONS) -> str:
    return DEFAULT if requested is None else checks.choice("implementation", requested, table)


def require_support(name: str, reason: str | None) -> None:
    if reason:
        raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
