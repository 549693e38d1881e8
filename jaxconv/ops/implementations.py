"""The tables of implementations that dispatch, `explain`, sweeps and tests all read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.ops import transposed
from jaxconv.pallas import choice
from jaxconv.pallas import conv as pallas
from jaxconv.pallas import gradients as pallas_gradients
from jaxconv.pallas import norm as pallas_norm
from jaxconv.pallas.target import Interpreter, Target, current_interpreter, target_for
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.spec.plan import Plan
from jaxconv.sums import conv as sums
from jaxconv.xla import forward, history, norm, strategies
from jaxconv.xla.method import Strategy
from jaxconv.xla.weight_gradient import weight_gradient


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a convolution. Transposed ones are made of its ordinary ones.

    Attributes:
      why_unsupported: Why it cannot run a spec on a target, or None if it can.
      plan_forward: How it would, with the least workspace if the limit cannot be met.
      forward: Does all eight steps.
      sums: Does step 3 of a fast tangent or input gradient, in whatever types it has.
      weight_gradient: From x and the cotangent of the sums.
      why_not_default: Why `implementation=None` passes it over.
    """

    why_unsupported: Callable[[ConvSpec, Target], str | None]
    plan_forward: Callable[[ConvSpec, Target], Plan]
    forward: Callable[[Operands, ConvSpec, Target], list[jax.Array]]
    sums: Callable[[Operands, ConvSpec, Target], list[jax.Array]]
    weight_gradient: Callable[[jax.Array, jax.Array, ConvSpec, Target], jax.Array]
    why_not_default: str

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


def _pure_jax(strategy: Strategy, why_not_default: str) -> Implementation:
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

    return Implementation(lambda spec, target: None, plan, run, run, of_weights, why_not_default)


def _kernel_weight_gradient(*arguments: Any) -> jax.Array:
    """The kernel has no form without aliasing."""
    if choice.may_alias():
        return pallas_gradients.weight_gradient(*arguments)
    return IMPLEMENTATIONS["xla"].weight_gradient(*arguments)


IMPLEMENTATIONS = {
    "reference": _pure_jax(strategies.REFERENCE, "it is kept plain, for checking the others"),
    "im2col": _pure_jax(strategies.IM2COL, "'xla' uses a patch matrix where that is faster"),
    "xla": _pure_jax(strategies.TUNED, "a tuning record shows the kernel right and faster"),
    "pallas": Implementation(
        pallas.why_unsupported,
        pallas.plan,
        pallas.conv,
        pallas_gradients.sums,
        _kernel_weight_gradient,
        "no tuning record from this hardware shows it right and faster",
    ),
}


@dataclasses.dataclass(frozen=True)
class NormImplementation:
    """One way to run `rms_norm`. `run` takes x and gamma.

    `backward` also takes the result's cotangent. Without one, JAX derives it.
    """

    run: Callable[[jax.Array, jax.Array, RmsNormSpec, Target], jax.Array]
    why_unsupported: Callable[[RmsNormSpec, Target], str | None] = lambda spec, target: None
    backward: Callable[..., list[jax.Array]] | None = None


NORM_IMPLEMENTATIONS = {
    "reference": NormImplementation(lambda x, gamma, spec, _: norm.plain(x, gamma, spec)),
    "xla": NormImplementation(lambda x, gamma, spec, at: norm.tuned(x, gamma, spec, at.platform)),
    "pallas": NormImplementation(
        pallas_norm.rms_norm, pallas_norm.why_unsupported, pallas_norm.backward
    ),
}


def checked_name(requested: Any, table: dict[str, Any] = IMPLEMENTATIONS) -> str | None:
    return None if requested is None else checks.choice("implementation", requested, table)


def default_for(spec: ConvSpec | RmsNormSpec, target: Target, backward: bool = False) -> str:
    """The kernel, where it has been checked on this problem and was faster."""
    found = choice.recorded(spec, target, backward)
    if isinstance(spec, RmsNormSpec):
        return "pallas" if found and found[0].beats_xla else "xla"
    if not found or spec.is_transposed or spec.numerics.has_one_sum:
        return "xla"
    if backward:
        can_run = spec.numerics.accumulator == "float32" and choice.may_alias()
        return "pallas" if can_run and found[0].beats_xla else "xla"
    if pallas.why_unsupported(spec, target):
        return "xla"
    plan = pallas.plan(spec, target)
    is_checked = plan.cost is not None and plan.cost.config == str(found[0].config)
    fits = spec.workspace_limit is None or plan.workspace_bytes <= spec.workspace_limit
    return "pallas" if found[0].beats_xla and is_checked and fits else "xla"


@dataclasses.dataclass(frozen=True)
class Request:
    """What a caller asked for, as a parameter. Lowering settles a name of None."""

    name: str | None = None
    interpreter: Interpreter | None = None

    @property
    def effects(self) -> frozenset[Any]:
        return self.interpreter.effects if self.interpreter else frozenset()

    def settle(self, spec: Any, platform: str, backward: bool = False) -> tuple[str, Target]:
        target = target_for(platform, self.interpreter)
        return self.name or default_for(spec, target, backward), target


def request(requested: Any, table: dict[str, Any] = IMPLEMENTATIONS) -> Request:
    name = checked_name(requested, table)
    return Request(name, current_interpreter.value if name == "pallas" else None)


def supported(
    table: dict[str, Any], spec: Any, request: Request, platform: str
) -> tuple[Any, Target]:
    """The table's entry that is to run a call, and where."""
    name, target = request.settle(spec, platform)
    if reason := table[name].why_unsupported(spec, target):
        raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
    return table[name], target
