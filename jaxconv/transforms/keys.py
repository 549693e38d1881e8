"""`Keys`: a key for stochastic rounding for each operation, step of a loop and device."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxconv.numerics import placement


class Keys(NamedTuple):
    """The keys of one jaxpr. Without stochastic rounding, both fields are None.

    Attributes:
      words: A Threefry key, as a pair of uint32.
      first: The index of the jaxpr's first operation.
    """

    words: jax.Array | None = None
    first: ArrayLike | None = None

    def _folded(self, number: ArrayLike) -> jax.Array:
        assert self.words is not None
        return jax.random.fold_in(jax.random.wrap_key_data(self.words, impl="threefry2x32"), number)

    def after(self, count: int) -> "Keys":
        return self if self.first is None else Keys(self.words, self.first + np.uint32(count))

    def for_step(self, step: jax.Array | None) -> "Keys":
        if step is None:
            return self
        # Steps count down from the top, so that they meet no operation's index.
        return Keys(jax.random.key_data(self._folded(~step)), self.first)

    def for_result(self, result: ShapedArray) -> jax.Array | None:
        """Returns the first operation's key. Devices whose results differ get different keys."""
        if self.first is None:
            return None
        key = self._folded(self.first)
        for axis in sorted(placement.varying(result)):
            key = jax.random.fold_in(key, lax.axis_index(axis))
        return key
