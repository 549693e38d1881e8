"""`SumTile`: a tile of a `Sum`'s output, as the kernels for portable sums see it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.cpu import runtime
from jaxconv.cpu.codegen import host, ir
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import Int, Pointer, Value
from jaxconv.cpu.codegen.views import View, dense_strides
from jaxconv.cpu.runtime import Kernel
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums.summer import Summer
from jaxconv.xla.tiles import Box

BUFFERS = ("x", "w", "starts", "sums")


@dataclasses.dataclass(frozen=True)
class SumTile:
    """The sums of one tile: for each item of a batch, those of x's rows with w's columns."""

    spec: ContractSpec
    tile: tuple[int, ...]

    @classmethod
    def summer(
        cls, spec: ContractSpec, build: Callable[[Self, Host], Kernel], name: str, scratch: int
    ) -> Summer:
        """Returns a summer that runs a kernel of `BUFFERS`. Each core needs `scratch` bytes."""

        def of_tile(x: jax.Array, w: jax.Array, box: Box) -> jax.Array:
            starts = jnp.zeros(len(box.sizes), np.int32)
            operands = [x, w, starts if box.sizes == spec.whole_shape else jnp.stack(box.starts)]
            sums = jax.ShapeDtypeStruct(box.sizes, np.float32)
            return runtime.call(build, cls(spec, box.sizes), operands, [sums])[0]

        fixed_bytes = host.current_host().cores * scratch
        return Summer(name, None, (0, 0), 4, of_tile=of_tile, fixed_bytes=fixed_bytes)

    def labels(self, side: str) -> dict[str, int]:
        """Returns the tile's size along each label of the "batch", or of only "x" or "w"."""
        problem = self.spec.sum
        of_x, of_w = problem.looped(problem.x), problem.looped(problem.w)
        return {
            label: size
            for label, size in zip(problem.y, self.tile, strict=True)
            if side == ("x" if label not in of_w else "batch" if label in of_x else "w")
        }

    def is_linear(self, label: str) -> bool:
        """Returns whether a label's values lie evenly spaced in each operand."""
        return all(label not in rule.inputs for rule in self.spec.sum.rules)

    def operand(self, side: str, address: Value) -> View:
        strides = dense_strides(self.spec.sum.shape(getattr(self.spec.sum, side)))
        return View.of(address, getattr(self.spec, f"{side}_dtype"), strides)

    def in_whole(self, within: Mapping[str, Int], starts: Value) -> dict[str, Int]:
        """Returns coordinates in the whole output, from those in the tile."""
        return {
            label: (Pointer(starts, "i32") + i).load().cast("sext", "i64") + within[label]
            for i, label in enumerate(self.spec.sum.y)
            if label in within
        }

    def offset(self, within: Mapping[str, Int]) -> Int:
        """Returns a sum's place in the kernel's result."""
        return ir.dot([within[label] for label in self.spec.sum.y], dense_strides(self.tile))
