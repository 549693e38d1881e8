"""Rewrites a `Sum` as a loop over the blocks of terms that a tensor core adds at once.

A *slot* is one place in a block. It holds a term, or the zero fill of a short block of channels.
"""

import dataclasses
import math
from typing import Any

from jaxconv.spec import symbolic
from jaxconv.spec.accumulate.order import SumOrder
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.numerics import unit_of
from jaxconv.spec.summation import Reader, Rule, Sum

BLOCK, LANE = "block of terms", "lane of the block"
type Loops = tuple[tuple[str, int], ...]
type Index = Any  # A JAX array or a value in a CPU kernel. Both have these operators.


def _count(loops: Loops) -> int:
    return math.prod(size for _, size in loops)


def _unravel(index: Index, loops: Loops) -> dict[str, Index]:
    found = {}
    for label, size in reversed(loops):
        found[label], index = index % size, index // size
    return found


@dataclasses.dataclass(frozen=True)
class Slots:
    """Which term is in each slot.

    Attributes:
      outer, inner: The taps that are outside and inside the loop over blocks of channels.
      channels: The other summed labels, which count as one row-major index.
      lanes: The slots in a block.
    """

    outer: Loops
    inner: Loops
    channels: Loops
    order: SumOrder
    lanes: int

    @property
    def _channel_blocks(self) -> int:
        """How many of them a slice of a split sum may read."""
        count = symbolic.ceil_div(_count(self.channels), self.order.channel_block)
        return symbolic.ceil_div(count, self.order.split_k) if self.order.interleave else count

    @property
    def _steps(self) -> int:
        return _count(self.outer) * self._channel_blocks * _count(self.inner)

    @property
    def _slice_steps(self) -> int:
        return symbolic.ceil_div(self._steps, 1 if self.order.interleave else self.order.split_k)

    @property
    def _slice_blocks(self) -> int:
        slots = self._slice_steps * self.order.channel_block
        return symbolic.larger(symbolic.ceil_div(slots, self.lanes), 1)

    @property
    def blocks(self) -> int:
        return self.order.split_k * self._slice_blocks

    @property
    def has_one_accumulator(self) -> bool:
        return self.order.split_k == 1 and self.order.promote_every is None

    def ends_slice(self, block: Index) -> Index:
        return block % self._slice_blocks > self._slice_blocks - 2

    def ends_run(self, block: Index) -> Index:
        """Returns whether the accumulator is read out, and cleared, after this block."""
        if self.order.promote_every is None:
            return self.ends_slice(block)
        length = self.order.promote_every // self.lanes
        return self.ends_slice(block) | (block % self._slice_blocks % length > length - 2)

    def locate(self, block: Index, lane: Index) -> tuple[dict[str, Index], Index]:
        """Returns a value within range for each summed label, and whether the slot has a term."""
        order, part = self.order, block // self._slice_blocks
        slot = block % self._slice_blocks * self.lanes + lane
        step = slot // order.channel_block
        is_term = step < self._slice_steps
        if not order.interleave:
            step = step + part * self._slice_steps
        found = _unravel(step, (*self.outer, (BLOCK, self._channel_blocks), *self.inner))
        first = found.pop(BLOCK)
        first = first * order.split_k + part if order.interleave else first
        channel = first * order.channel_block + slot % order.channel_block
        is_term = is_term & (step < self._steps) & (channel < _count(self.channels))
        return found | _unravel(channel, self.channels), is_term


@dataclasses.dataclass(frozen=True)
class Slot(Rule):
    """A summed label's value in the slot (block, lane), as `BlockedSum.slots` gives it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockedSum(Sum):
    """A sum over `BLOCK` and `LANE`, from which the original summed labels are derived."""

    slots: Slots


def _slots(problem: Sum, order: SumOrder, lanes: int) -> Slots:
    taps = [label for label in problem.taps if label in problem.summed]
    copies = [rule.inputs[2] for rule in problem.rules if isinstance(rule, Reader) and taps]
    inner = {"hopper": taps[-2:-1], "inside": taps, "outside": []}[order.taps] + copies
    outer = [label for label in taps if label not in inner]
    channels = [label for label in problem.summed if label not in outer + inner]
    count, block = math.prod(problem.shape(channels)), order.channel_block
    is_short = not symbolic.is_any(count) and 0 < count < block and block % lanes == 0
    if is_short and order.promote_every is None:  # Zero fill changes no sum, so most can go.
        lanes = min(lanes, count)
        order = dataclasses.replace(order, channel_block=symbolic.ceil_div(count, lanes) * lanes)
    loops = (tuple((a, problem.sizes[a]) for a in each) for each in (outer, inner, channels))
    return Slots(next(loops), next(loops), next(loops), order, lanes)


def in_blocks(spec: ContractSpec) -> ContractSpec:
    """Returns the same sums as a `BlockedSum`, in the order that the numerics give."""
    problem, order = spec.sum, spec.numerics.order or SumOrder()
    if spec.numerics.order and any(
        isinstance(r, Reader) and r.axis.copies > 1 for r in problem.rules
    ):
        raise NotImplementedError(
            f"order={order} cannot give the sums that padding_mode adds to the gradient of x, or "
            "to a transposed convolution; pad x yourself, or leave the order out."
        )
    slots = _slots(problem, order, unit_of(spec.numerics).block)
    if symbolic.surely_above(slots.blocks * slots.lanes, INDEX_LIMIT // 2):
        raise ValueError(
            f"accumulate={spec.numerics.accumulate!r} sums at most {INDEX_LIMIT // 2} terms, zero "
            f"fill included, and this call has {slots.blocks * slots.lanes}; split it."
        )
    outputs = (loop for loop in problem.loops if loop[0] in problem.y)
    loops = (*outputs, (BLOCK, slots.blocks), (LANE, slots.lanes))
    derived = (Slot(label, problem.sizes[label], (BLOCK, LANE)) for label in problem.summed)
    rules = (*problem.rules, *derived)
    return spec.replace(sum=BlockedSum(loops, problem.x, problem.w, problem.y, rules, slots=slots))
