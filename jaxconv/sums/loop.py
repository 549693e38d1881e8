"""The loop over the tiles of a sum's output, and over the chunks of each tile's terms."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxconv.spec import symbolic
from jaxconv.spec.accumulate.tensor_cores import GPUS
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import plain_mode, uses_tensor_cores
from jaxconv.spec.plan import Plan
from jaxconv.sums import blocks, exact, fast, sequential, slots, tensor_cores, tiling
from jaxconv.sums.blocks import Block, Region
from jaxconv.sums.summer import KernelFor, Summer
from jaxconv.xla import tiles, workspace
from jaxconv.xla.tiles import Box

# Each portable row of `ACCUMULATE_MODES` has an entry. The other rows, and integers, use "fast".
SUMMERS = {"fast": fast.summer, "exact": exact.summer, "sequential": sequential.summer}
SUMMERS |= dict.fromkeys(GPUS, tensor_cores.summer)


@dataclasses.dataclass(frozen=True)
class Loop:
    """A sum, with the method and the tile sizes that it runs with."""

    spec: ContractSpec
    summer: Summer
    tile: dict[str, int]
    outputs: tiles.Outputs
    reserved: int

    @classmethod
    def of(
        cls,
        spec: ContractSpec,
        platform: str,
        reserved: int = 0,
        whole: Sequence[str] = (),
        results: int = 1,
        kernel: KernelFor = None,
    ) -> "Loop":
        """Returns the loop for a spec. It leaves `reserved` bytes, and never splits `whole`."""
        if uses_tensor_cores(spec.numerics):
            spec, whole = slots.in_blocks(spec), (*whole, slots.LANE)
        largest = spec.replace(sum=spec.sum.at_most())
        summer = kernel(spec) if kernel else SUMMERS[plain_mode(spec.numerics)](largest, platform)
        outputs = tiles.Outputs(*spec.type_of("y"), results)
        reserved += outputs.workspace_bytes
        limit: float = workspace.budget(spec.workspace_limit, workspace.DEFAULT, reserved)
        is_one_dot = summer.one_dot_bytes < math.inf and not spec.sum.rules
        fits = spec.sum.is_symbolic or summer.one_dot_bytes <= limit
        if spec.workspace_limit is None and is_one_dot and fits:  # No tiles, as in einsum.
            return cls(spec, summer, dict(spec.sum.loops), outputs, reserved)
        if platform == "cpu":
            limit = min(limit, summer.cpu_tile_bytes)
        tile = tiling.choose_tile(largest, summer, limit, whole)
        tile = {
            label: size if label in whole else symbolic.smaller(size, tile[label])
            for label, size in spec.sum.loops
        }
        return cls(spec, summer, tile, outputs, reserved)

    def plan(self) -> Plan:
        needed = self.reserved + tiling.tile_bytes(self.spec, self.summer, self.tile)
        return Plan(self.summer.name, tuple(self.tile[label] for label in self.spec.sum.y), needed)

    def run(
        self,
        x: jax.Array | None,
        w: jax.Array | None,
        finish: Callable[[jax.Array, Box], list[jax.Array]],
        skip: jax.Array | None = None,
    ) -> list[jax.Array]:
        """Returns the results, where `finish` turns each tile's sums into its part of them.

        The sums are +0, and x and w are not read, if either is None or if `skip` is true.
        """
        spec, problem = self.spec, self.spec.sum
        shape = tuple(self.tile[label] for label in problem.y)
        limits: dict[str, tuple[ArrayLike, ArrayLike]] = {
            label: (0, size - lax.axis_index(mesh_axes) * problem.sizes[label])
            for label, mesh_axes, size in spec.across.uneven
        }
        for label, mesh_axes, distance, axis in spec.across.trimmed:
            first = axis.low - lax.axis_index(mesh_axes) * distance
            limits[label] = first, first + axis.size

        def no_terms[T](scratch: T) -> tuple[jax.Array, T]:
            return jnp.zeros(shape, spec.epilogue_dtype), scratch

        def all_terms[T](box: Box, scratch: T) -> tuple[jax.Array, T]:
            assert x is not None and w is not None
            if self.summer.of_tile:
                return self.summer.of_tile(x, w, box), scratch
            assert self.summer.total

            def fold[C](body: Callable[[Block, Block, C], C], carry: C) -> C:
                def chunk(region: Region, carry: C) -> C:
                    left = blocks.read(x, problem.x, problem, region)
                    return body(left, blocks.read(w, problem.w, problem, region), carry)

                region = _region(problem.y, box) | Region({}, {}, limits)
                return self._for_each_chunk(problem.summed, region, chunk, carry)

            return self.summer.total(fold, shape, scratch)

        def one_tile[T](box: Box, state: tuple[list[jax.Array], T]) -> tuple[list[jax.Array], T]:
            ys, scratch = state
            if x is None or w is None or problem.terms == 0:
                total, scratch = no_terms(scratch)
            elif skip is None:
                total, scratch = all_terms(box, scratch)
            else:
                total, scratch = lax.cond(skip, no_terms, lambda s: all_terms(box, s), scratch)
            # The barrier keeps XLA from merging the epilogue into the sum, and moving a rounding.
            parts = finish(lax.optimization_barrier(total), box)
            return self.outputs.write(ys, parts, box), scratch

        state = self.outputs.allocate(), self.summer.scratch(shape)
        ys, _ = tiles.for_each_overlapping_box(spec.whole_shape, shape, one_tile, state)
        return self.outputs.results(ys)

    def _for_each_chunk[T](
        self, labels: Sequence[str], region: Region, body: Callable[[Region, T], T], carry: T
    ) -> T:
        """Runs `body` on each chunk of the terms, in nested loops that keep their order."""
        if not labels:
            return body(region, carry)

        def inner(box: Box, carry: T) -> T:
            return self._for_each_chunk(labels[1:], region | _region(labels[:1], box), body, carry)

        label, size, step = labels[0], self.spec.sum.sizes[labels[0]], self.tile[labels[0]]
        if size == step or not symbolic.is_any(size):
            return tiles.for_each_box([size], [step], inner, carry)

        # There may be no partial chunk, so the last one overlaps, and masks the repeated terms.
        def masked(index: jax.Array, carry: T) -> T:
            first = index * step
            start = jnp.minimum(first, jnp.int32(size - step))
            own = Region({label: start}, {label: step}, {label: (first, jnp.int32(size))})
            return self._for_each_chunk(labels[1:], region | own, body, carry)

        return lax.fori_loop(jnp.int32(0), tiles.count_boxes(size, step), masked, carry)


def _region(labels: Sequence[str], box: Box) -> Region:
    starts = dict(zip(labels, box.starts, strict=True))
    return Region(starts, dict(zip(labels, box.sizes, strict=True)))
