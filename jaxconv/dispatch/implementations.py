"""The tables of implementations that dispatch, `explain`, sweeps and tests all read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax

from jaxconv.cpu import conv as cpu
from jaxconv.cpu.group_norm import kernels as group_norm
from jaxconv.pallas import choice
from jaxconv.pallas import conv as pallas
from jaxconv.pallas import gradients as pallas_gradients
from jaxconv.pallas import norm as pallas_norm
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import Target
from jaxconv.sums import pure_jax
from jaxconv.sums.summer import KernelFor
from jaxconv.xla import norm, strategies, workspace
from jaxconv.xla.method import Method, Strategy
from jaxconv.xla.weight_gradient import weight_gradient

type ImplementationName = Literal["reference", "im2col", "xla", "cpu", "pallas"]
type NormImplementationName = Literal["reference", "xla", "pallas"]
type Forward = Callable[[Operands, ConvSpec, Target], list[jax.Array]]
type Gradient = Callable[[jax.Array, jax.Array, ConvSpec, Target], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row[Spec]:
    """What dispatch asks of a row in either table.

    Attributes:
      why_unsupported: Returns why it cannot run a spec on a target, or None if it can.
      why_not_default: Returns why `implementation=None` skips it, or None where it is the best
        choice. Its last argument says whether the pass is backward.
      why_default: The reason that `explain` gives for preferring it.
      uses_interpreter: Whether it runs in the interpreter when `interpret_pallas()` is active.
      takes_groups: Whether it has grouped convolutions, which `vmap` can then use.
    """

    why_unsupported: Callable[[Spec, Target], str | None] = lambda *_: None
    why_not_default: Callable[[Spec, Target, bool], str | None] = lambda *_: None
    why_default: str = "it is the fastest of those that can run this call"
    uses_interpreter: bool = False
    takes_groups: bool = True


@dataclasses.dataclass(frozen=True)
class Implementation(Row[ConvSpec]):
    """One way to run a convolution.

    Attributes:
      plan: Returns how it would run, with the least workspace if the limit cannot be met.
      forward: Computes the results, epilogue included.
      sums: Convolves a tangent or a cotangent of any dtype, with no epilogue.
      weight_gradient: Computes it from x and the cotangent of the sums.
      input_gradient: Computes it from that cotangent and w. An implementation that has one also
        runs transposed and integer convolutions, and takes either weight layout in every pass.
        For the rest, `passes` builds all three from their ordinary convolutions.
      backward_data: Given a zero-padded spec and the cotangent's dtype, returns a method that gives
        the input gradient in one library call, if it has one.
      portable_kernel: Its way to sum in the portable modes that it supports, if not in pure JAX.
      takes_contraction: Returns whether that kernel can also sum a contraction on a target.
    """

    plan: Callable[[ConvSpec, Target], Plan]
    forward: Forward
    sums: Forward
    weight_gradient: Gradient
    input_gradient: Gradient | None = None
    backward_data: Callable[[ConvSpec, str, Target], Method | None] = lambda *_: None
    portable_kernel: KernelFor = None
    takes_contraction: Callable[[ContractSpec, Target], bool] = lambda *_: False


@dataclasses.dataclass(frozen=True)
class NormImplementation(Row[NormCallSpec]):
    """One way to run `rms_norm`. Without `backward`, which also takes dy, JAX derives it."""

    run: Callable[[jax.Array, jax.Array, NormCallSpec, Target], jax.Array]
    backward: Callable[..., list[jax.Array]] | None = None


def _pure_jax(strategy: Strategy, why_not_default: str | None) -> Implementation:
    def of_weights(x: jax.Array, g: jax.Array, spec: ConvSpec, target: Target) -> jax.Array:
        return weight_gradient(x, g, spec, target.platform, strategy)

    def backward_data(spec: ConvSpec, g_dtype: str, target: Target) -> Method | None:
        method = strategy.input_gradient(spec, g_dtype, target.platform)
        fits = method is not None and workspace.is_untiled(spec, method, spec.reserved_bytes)
        return method if fits else None

    plan = functools.partial(pure_jax.plan, strategy)
    run = functools.partial(pure_jax.conv, strategy)
    return Implementation(
        plan,
        run,
        run,
        of_weights,
        backward_data=backward_data,
        why_not_default=lambda *_: why_not_default,
    )


def _pallas_weight_gradient(x: jax.Array, g: jax.Array, spec: ConvSpec, at: Target) -> jax.Array:
    """Returns the kernel's result, or "xla"'s if the aliasing that the kernel needs is off."""
    if choice.may_alias():
        return pallas_gradients.weight_gradient(x, g, spec, at)
    return IMPLEMENTATIONS["xla"].weight_gradient(x, g, spec, at)


# In each table, the default is the last row whose `why_not_default` returns None.
IMPLEMENTATIONS = {
    "reference": _pure_jax(strategies.REFERENCE, "it is kept plain, for checking the others"),
    "im2col": _pure_jax(strategies.IM2COL, "'xla' uses a patch matrix where that is faster"),
    "xla": _pure_jax(strategies.TUNED, None),
    "cpu": Implementation(
        plan=cpu.plan,
        forward=cpu.conv,
        sums=cpu.conv,
        weight_gradient=cpu.weight_gradient_of,
        input_gradient=cpu.input_gradient,
        portable_kernel=cpu.portable_kernel,
        takes_contraction=cpu.takes_contraction,
        why_unsupported=cpu.why_unsupported,
        why_not_default=cpu.why_not_default,
        why_default=cpu.IS_FASTER,
    ),
    "pallas": Implementation(
        plan=pallas.plan,
        forward=pallas.conv,
        sums=pallas_gradients.sums,
        weight_gradient=_pallas_weight_gradient,
        why_unsupported=pallas.why_unsupported,
        why_not_default=pallas.why_not_default,
        why_default=choice.IS_RECORDED,
        takes_groups=False,
        uses_interpreter=True,
    ),
}
NORM_IMPLEMENTATIONS = {
    "reference": NormImplementation(lambda x, gamma, spec, _: norm.plain(x, gamma, spec=spec)),
    "xla": NormImplementation(
        lambda x, gamma, spec, at: norm.tuned(x, gamma, spec, at.platform),
        lambda x, gamma, dy, spec, at: norm.tuned_backward(x, gamma, dy, spec, at.platform),
    ),
    "pallas": NormImplementation(
        run=pallas_norm.rms_norm,
        backward=pallas_norm.backward,
        why_unsupported=pallas_norm.why_unsupported,
        why_not_default=lambda spec, at, backward: (
            choice.why_not_recorded(spec, at, backward) or pallas_norm.why_unsupported(spec, at)
        ),
        uses_interpreter=True,
    ),
}


def other_norm(operands: Sequence[jax.Array], spec: NormCallSpec, target: Target) -> jax.Array:
    """Returns a group norm or a portable norm, for which callers name no implementation."""
    if group_norm.takes(spec, target):
        return group_norm.forward(operands, spec)
    return norm.plain(*operands, spec=spec)


def group_norm_backward(
    arrays: Sequence[jax.Array], spec: NormCallSpec, target: Target
) -> list[jax.Array]:
    """Returns a fast group norm's gradients, from its operands and dy."""
    if group_norm.takes(spec, target):
        return group_norm.backward(arrays, spec)
    return norm.derivative(*arrays, backward=True, spec=spec)
