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
from jaxconv.xla import forward, strategies
from jaxconv.xla.method import Strategy


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run `conv`.

    Attributes:
      limits: Why it cannot run a spec on a target, or None if it can.
      plan: How it would. Raises ValueError if the workspace limit cannot be met.
      run: Takes x, w, bias, residual, the spec and the target, and does all eight steps.
      gradients: The XLA strategy that computes its tangents and cotangents.
      why_not_default: Why `implementation=None` passes it over.
    """

    limits: Callable[[ConvSpec, Target], str | None]
    plan: Callable[[ConvSpec, Target], Plan]
    run: Callable[..., jax.Array]
    gradients: Strategy
    why_not_default: str | None

    def why_unsupported(self, spec: ConvSpec, target: Target) -> str | None:
        return why_numerics_unsupported(spec) or self.limits(spec, target)


def why_numerics_unsupported(spec: ConvSpec) -> str | None:
    for field, supported in (("accumulate", "fast"), ("rounding", "nearest"), ("saturate", False)):
        if (value := getattr(spec.numerics, field)) != supported:
            return f"{field}={value!r} is not implemented; pass {field}={supported!r}"
    return None


def _pure_jax(strategy: Strategy, why_not_default: str | None) -> Implementation:
    def run(x: Any, w: Any, bias: Any, residual: Any, spec: ConvSpec, target: Target) -> jax.Array:
        return forward.conv(x, w, bias, residual, spec, target.platform, strategy)

    return Implementation(
        lambda spec, target: None,
        lambda spec, target: forward.plan(spec, target.platform, strategy),
        run,
        strategy,
        why_not_default,
    )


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
