"""The forward pass of "reference", "im2col" and "xla".

Fast floating-point sums use the lowering that a `Strategy` picks. All others use this package, with
any kernel that a back end has for them.
"""

import dataclasses

import jax

from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import Target
from jaxconv.sums import conv as sums
from jaxconv.sums.summer import KernelFor
from jaxconv.xla import forward, history
from jaxconv.xla.method import Strategy


def plan(strategy: Strategy, spec: ConvSpec, target: Target, kernel: KernelFor = None) -> Plan:
    if spec.has_history:
        joined = plan(strategy, history.joined_spec(spec), target, kernel)
        return dataclasses.replace(joined, extra_passes=(history.PASS,))
    if sums.is_needed(spec):
        return sums.plan(spec, target.platform, kernel)
    return forward.plan(spec, target.platform, strategy)


def conv(
    strategy: Strategy, operands: Operands, spec: ConvSpec, target: Target, kernel: KernelFor = None
) -> list[jax.Array]:
    if spec.has_history:
        operands, spec = history.join(operands, spec), history.joined_spec(spec)
    if sums.is_needed(spec):
        return sums.conv(operands, spec, target.platform, kernel)
    return forward.conv(operands, spec, target.platform, strategy)
