"""A producer warpgroup that fills rings of buffers, and the consumers that empty them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import fragments, hopper
from jaxconv.pallas.fragments import Allocation, Index, Ref


def specialise(produce: Callable[[], None], consume: Callable[[jax.Array], None]) -> None:
    """Gives each warpgroup its role. `consume` takes the consumer's number."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == hopper.CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(hopper.PRODUCER_REGISTERS, action="decrease")
        produce()

    @pl.when(warpgroup < hopper.CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(hopper.CONSUMER_REGISTERS, action="increase")
        consume(warpgroup)


def barriers(slots: int, copies: int, readers: int, teams: int = 1, cluster: int = 1) -> Allocation:
    """Returns a `Ring`'s "ready" and "free" barriers.

    A waiter must see every phase of a barrier, so each team of consumers has its own "ready" ones.
    """
    ready = plgpu.Barrier(num_arrivals=copies, num_barriers=teams * slots)
    if cluster == 1:
        return ready, plgpu.Barrier(num_arrivals=readers, num_barriers=slots)
    return ready, plgpu.ClusterBarrier(
        collective_axes=(fragments.CLUSTER,), num_arrivals=readers, num_barriers=slots
    )


@dataclasses.dataclass(frozen=True)
class Ring:
    """A circular queue of buffers. `use` counts the slots filled since the kernel started."""

    slots: int
    ready: Ref
    free: Ref

    def slot(self, use: jax.Array) -> jax.Array:
        return lax.rem(use, np.int32(self.slots))

    def claim(self, use: jax.Array, team: Index = 0) -> tuple[jax.Array, Ref]:
        """Waits until a slot may be filled. Returns it, and the barrier for its copies."""
        slot = self.slot(use)
        pl.when(use >= self.slots)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot, self.ready.at[team * self.slots + slot]

    def drain(self, uses: jax.Array) -> None:
        """Waits until all slots are free, as a block must outlive its cluster's arrivals."""
        used = jnp.minimum(uses, self.slots)
        pl.loop(np.int32(0), used)(lambda slot: plgpu.barrier_wait(self.free.at[slot]))

    def next(self, slot: jax.Array) -> jax.Array:
        """Returns the next slot, avoiding an integer modulo."""
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def previous(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == 0, self.slots, slot) - 1

    def wait(self, slot: jax.Array, team: Index = 0) -> None:
        plgpu.barrier_wait(self.ready.at[team * self.slots + slot])

    def release(self, slot: jax.Array, fence: bool) -> None:
        """Frees a slot. Loads into registers need the `fence`, and wgmma's own reads do not."""
        if fence:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.free.at[slot])
