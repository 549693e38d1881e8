"""`Double`: an array of float64 whose every operation is rounded once, on any backend."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, rounding
from jaxconv.numerics.portable.machines import SIGN, Machine
from jaxconv.spec import formats
from jaxconv.spec.formats import FORMATS

type Number = Double | float

# Adding this rounds a float64 below 2**51 to an integer, which its low bits then hold.
_ROUNDER = 1.5 * 2**52


def _raw(value: Number) -> jax.Array:
    return value.bits if isinstance(value, Double) else jnp.asarray(bits.constant(value, "float64"))


def _ordered(value: Number) -> jax.Array:
    """Returns integers that sort as the values do, unless one is NaN."""
    raw = _raw(value)
    return jnp.where(raw < 0, SIGN - raw, raw)


@dataclasses.dataclass(frozen=True, eq=False)
class Double:
    """The bits of float64 values, with Python's operators. It needs JAX's 64-bit mode."""

    bits: jax.Array
    machine: Machine

    @classmethod
    def of(cls, x: jax.Array, machine: Machine) -> "Double":
        """Returns floats of any type, or integers of at most 32 bits, exactly."""
        if jnp.issubdtype(x.dtype, jnp.integer):
            return cls(x.astype(np.int64), machine).from_integer(x.astype(np.int64))
        if x.dtype == np.float64:
            return cls(bits.of(x), machine)
        if x.dtype == jnp.bfloat16:
            raw = bits.of(x).astype(np.int32) << 16
        else:  # The subnormals of the narrower types are normal in float32.
            raw = bits.of(x.astype(np.float32))
        size = bits.magnitude(raw)
        is_tiny = size < 1 << 23
        # A subnormal is a count of 2**-149. Converting that count normalises it.
        normal = jnp.where(is_tiny, bits.of(size.astype(np.float32)), size).astype(np.int64)
        offset = jnp.where(is_tiny, 896 - 149, jnp.where(bits.is_finite(raw), 896, 2 * 896))
        wide = jnp.where(size == 0, 0, (normal << 29) + (offset << 52))
        return cls(wide | (raw.astype(np.int64) & SIGN), machine)

    def to(self, dtype: str) -> jax.Array:
        """Returns the values rounded once, to nearest. Each type has one NaN."""
        if dtype == "float64":
            return bits.to_float(jnp.where(self.is_nan, _raw(np.nan), self.bits))
        if dtype not in formats.ARITHMETIC_DTYPES:
            sticky = bits.shift_right_sticky(self.bits, 29) << 29  # So float32 holds it.
            return rounding.portable_cast(self.with_bits(sticky).to("float32"), dtype)
        target, size = FORMATS[dtype], bits.magnitude(self.bits)
        binade = (size >> 52) - (1023 + target.min_exponent)
        significand = size & (1 << 52) - 1 | 1 << 52
        dropped = jnp.minimum(52 - target.fraction_bits - jnp.minimum(binade, 0), 62)
        odd = significand >> dropped & 1
        kept = (significand + ((1 << dropped - 1) - 1) + odd) >> dropped
        # The leading bit of `kept` adds one to the exponent field, unless it is subnormal.
        field = jnp.maximum(binade, 0) << target.fraction_bits
        infinity, nan = (bits.constant(each, dtype) for each in (np.inf, np.nan))
        result = jnp.minimum(field + kept, infinity).astype(nan.dtype)
        result = jnp.where(self.is_negative, result | np.iinfo(nan.dtype).min, result)
        return lax.bitcast_convert_type(jnp.where(self.is_nan, nan, result), dtype)

    def with_bits(self, raw: jax.Array) -> "Double":
        return Double(raw, self.machine)

    def stored(self) -> "Double":
        """Returns the values behind a barrier, so that XLA does not compute them for each use."""
        return self.with_bits(lax.optimization_barrier(self.bits))

    def constant(self, value: float) -> "Double":
        return self.with_bits(_raw(value))

    def from_integer(self, count: jax.Array) -> "Double":
        """Returns int64 values below 2**51 in size, on this machine."""
        return self.with_bits(_raw(_ROUNDER) + count) - _ROUNDER

    def nearest_integer(self) -> tuple["Double", jax.Array]:
        """Returns values below 2**51 in size rounded to integers, as floats and as int64."""
        shifted = self + _ROUNDER
        return shifted - _ROUNDER, shifted.bits - _raw(_ROUNDER)

    def _apply(self, operation: Callable[..., jax.Array], a: Number, b: Number) -> "Double":
        left, right = _raw(a), _raw(b)
        if left.ndim and right.ndim:
            left, right = jnp.broadcast_arrays(left, right)
        return self.with_bits(operation(left, right))

    def __add__(self, other: Number) -> "Double":
        return self._apply(self.machine.add, self, other)

    def __mul__(self, other: Number) -> "Double":
        return self._apply(self.machine.multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Number) -> "Double":
        return self + -other

    def __rsub__(self, other: Number) -> "Double":
        return -self + other

    def __truediv__(self, other: Number) -> "Double":
        return self._apply(self.machine.divide, self, other)

    def __rtruediv__(self, other: Number) -> "Double":
        return self._apply(self.machine.divide, other, self)

    def sqrt(self) -> "Double":
        return self.with_bits(self.machine.sqrt(self.bits))

    def __neg__(self) -> "Double":
        return self.with_bits(self.bits ^ SIGN)

    def __abs__(self) -> "Double":
        return self.with_bits(bits.magnitude(self.bits))

    def negated_where(self, condition: jax.Array) -> "Double":
        return where(condition, -self, self)

    @property
    def is_negative(self) -> jax.Array:
        """Whether the sign bit is set, as it is in -0."""
        return self.bits < 0

    @property
    def is_nan(self) -> jax.Array:
        return bits.is_nan(self.bits)

    @property
    def is_finite(self) -> jax.Array:
        return bits.is_finite(self.bits)

    def _compare(self, relation: Callable[..., jax.Array], other: Number) -> jax.Array:
        is_nan = self.is_nan | other.is_nan if isinstance(other, Double) else self.is_nan
        return relation(_ordered(self), _ordered(other)) & ~is_nan

    def equals(self, other: Number) -> jax.Array:
        return self._compare(jnp.equal, other)

    def __lt__(self, other: Number) -> jax.Array:
        return self._compare(jnp.less, other)

    def __gt__(self, other: Number) -> jax.Array:
        return self._compare(jnp.greater, other)

    def clipped(self, limit: float) -> "Double":
        """Returns the values held between -limit and limit. A NaN stays."""
        is_beyond = (bits.magnitude(self.bits) > _raw(limit)) & ~self.is_nan
        return self.with_bits(jnp.where(is_beyond, self.bits & SIGN | _raw(limit), self.bits))

    def polynomial(self, coefficients: Sequence[float]) -> "Double":
        """Returns a polynomial of the values, given its coefficients from the constant term up."""
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total


def where(condition: jax.Array, if_true: Number, if_false: Number) -> Double:
    """Returns a choice between two values, of which at least one is a `Double`."""
    model = if_true if isinstance(if_true, Double) else if_false
    assert isinstance(model, Double)
    return model.with_bits(jnp.where(condition, _raw(if_true), _raw(if_false)))
