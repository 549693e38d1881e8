"""A producer warpgroup that fills rings of buffers, and the consumers that empty them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import fragments, hopper
from jaxconv.pallas.fragments import Ref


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


def barriers(slots: int, copies: int, readers: int, teams: int = 1, cluster: int = 1) -> Any:
    """A ring's. A waiter must see every phase of a barrier, so each team is told on its own."""
    ready = plgpu.Barrier(num_arrivals=copies, num_barriers=teams * slots)
    if cluster == 1:
        return ready, plgpu.Barrier(num_arrivals=readers, num_barriers=slots)
    return ready, plgpu.ClusterBarrier(
        collective_axes=(fragments.CLUSTER,), num_arrivals=readers, num_barriers=slots
    )


@dataclasses.dataclass(frozen=True)
class Ring:
    """`use` counts the fillings of any of its slots, from the start of the kernel."""

    slots: int
    ready: Ref
    free: Ref

    def slot(self, use: jax.Array) -> jax.Array:
        return lax.rem(use, np.int32(self.slots))

    def claim(self, use: jax.Array, team: Any = 0) -> tuple[jax.Array, Ref]:
        """Waits until a slot may be filled. Returns it, and the barrier for its copies."""
        slot = self.slot(use)
        pl.when(use >= self.slots)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot, self.ready.at[team * self.slots + slot]

    def drain(self, uses: jax.Array) -> None:
        """A block must outlive the arrivals that the rest of its cluster sends it."""
        used = jnp.minimum(uses, self.slots)
        pl.loop(np.int32(0), used)(lambda slot: plgpu.barrier_wait(self.free.at[slot]))

    def next(self, slot: jax.Array) -> jax.Array:
        """A consumer's main loop has no time to divide."""
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def previous(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == 0, self.slots, slot) - 1

    def wait(self, slot: jax.Array, team: Any = 0) -> None:
        plgpu.barrier_wait(self.ready.at[team * self.slots + slot])

    def release(self, slot: jax.Array, fence: bool) -> None:
        """Loads need a fence before the copy engine overwrites them, and wgmma's reads do not."""
        if fence:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.free.at[slot])
