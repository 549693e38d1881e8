"""The table of implementations that dispatch, `explain`, sweeps and tests all read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.pallas import conv as pallas
from jaxconv.pallas.target import Target
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.plan import Plan
from jaxconv.sums import conv as sums
from jaxconv.xla import forward, strategies
from jaxconv.xla.method import Strategy


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run `conv`.

    Attributes:
      why_unsupported: Why it cannot run a spec on a target, or None if it can.
      plan: How it would. Raises ValueError if the workspace limit cannot be met.
      run: Takes x, w, bias, residual, the key, the spec and the target, and does all eight steps.
      gradients: The XLA strategy that computes its tangents and cotangents.
      why_not_default: Why `implementation=None` passes it over.
    """

    why_unsupported: Callable[[ConvSpec, Target], str | None]
    plan: Callable[[ConvSpec, Target], Plan]
    run: Callable[..., jax.Array]
    gradients: Strategy
    why_not_default: str | None


def _pure_jax(strategy: Strategy, why_not_default: str | None) -> Implementation:
    """Where the result has only one right value, they all compute it in the same way."""

    def plan(spec: ConvSpec, target: Target) -> Plan:
        if sums.is_needed(spec):
            return sums.plan(spec, target.platform)
        return forward.plan(spec, target.platform, strategy)

    def run(
        x: Any, w: Any, bias: Any, residual: Any, key: Any, spec: ConvSpec, target: Target
    ) -> jax.Array:
        if sums.is_needed(spec):
            return sums.conv(x, w, bias, residual, key, spec, target.platform)
        return forward.conv(x, w, bias, residual, key, spec, target.platform, strategy)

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
DEFAULT = "xla"


def implementation_name(requested: Any) -> str:
    if requested is None:
        return DEFAULT
    return checks.choice("implementation", requested, IMPLEMENTATIONS)


def checked_plan(name: str, spec: ConvSpec, target: Target) -> Plan:
    """Raises unless this very implementation can run the spec."""
    if reason := IMPLEMENTATIONS[name].why_unsupported(spec, target):
        raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
    return IMPLEMENTATIONS[name].plan(spec, target)
