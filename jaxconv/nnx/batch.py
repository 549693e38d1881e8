"""Flax's layers take any number of batch axes, and jaxconv's functions take one."""

import dataclasses
import math

import jax

from jaxconv.ops import arrays


@dataclasses.dataclass(frozen=True)
class Batch:
    shape: tuple[int, ...]
    item_ndim: int

    def flatten(self, name: str, value: object) -> jax.Array | None:
        """Returns the array with its batch axes merged into one, or None for None."""
        if value is None:
            return None
        array, count = arrays.as_array(name, value), len(self.shape)
        if name == "residual" and math.prod(array.shape[: -self.item_ndim]) == 1:
            return array.reshape(array.shape[-self.item_ndim :])  # It broadcasts over the batch.
        if name == "segment_ids" and array.shape[:-1] == self.shape:
            return array.reshape(math.prod(self.shape), array.shape[-1])
        if name == "segment_ids":
            raise ValueError(
                f"segment_ids has shape {array.shape}; pass the batch axes of inputs, "
                f"{self.shape}, and then time."
            )
        if array.ndim != count + self.item_ndim or array.shape[:count] != self.shape:
            raise ValueError(
                f"{name} has shape {array.shape}; pass the batch axes of inputs, {self.shape}, "
                f"then {self.item_ndim - 1} spatial axes and the features."
            )
        return array.reshape(math.prod(self.shape), *array.shape[count:])

    def restore[T](self, results: T) -> T:
        return jax.tree.map(lambda each: each.reshape(*self.shape, *each.shape[1:]), results)
