"""`Options`: how jaxconv is to run an operation that it takes over, and in which types."""

import dataclasses

import jax
from jax.typing import DTypeLike

from jaxconv.dispatch.implementations import IMPLEMENTATIONS, ImplementationName
from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic
from jaxconv.ops.round_to import round_to
from jaxconv.spec import checks, formats
from jaxconv.spec.numerics import (
    Numerics,
    PrecisionName,
    check_numerics,
    mode_of,
    names_formats,
    operands_for,
    precision_name,
)


@dataclasses.dataclass(frozen=True)
class Options:
    numerics: Numerics
    implementation: ImplementationName | None

    @classmethod
    def parse(cls, numerics: object, implementation: ImplementationName | None) -> "Options":
        if implementation is not None:
            checks.choice("implementation", implementation, IMPLEMENTATIONS)
        return cls(Numerics() if numerics is None else check_numerics(numerics), implementation)

    @property
    def request(self) -> Request:
        return Request.parse(self.implementation, IMPLEMENTATIONS)

    @property
    def rounds(self) -> bool:
        """Whether the numerics name any format or way to round."""
        return names_formats(self.numerics)

    def why_not(self, dtype: DTypeLike) -> str | None:
        """Returns why they do not apply to an operation whose result has this type."""
        if not jax.dtypes.issubdtype(dtype, jax.numpy.inexact):
            return "integer sums have one right result, and no rounding"
        if str(dtype) in formats.COMPLEX_DTYPES and self.rounds:
            return "complex numbers have no narrower formats"
        if str(dtype) in formats.COMPLEX_DTYPES and not mode_of(self.numerics).takes_complex:
            return f"accumulate={self.numerics.accumulate!r} takes no complex numbers"
        return None

    def numerics_for_lax(self, dtype: DTypeLike, precision: object) -> Numerics:
        """Returns the numerics for an operation of `lax` with this result type and precision."""
        numerics = self.numerics_for(dtype, precision_name(precision))
        if str(dtype) in formats.COMPLEX_DTYPES:
            return numerics
        return dataclasses.replace(numerics, operands=operands_for(numerics, precision))

    def numerics_for(self, dtype: DTypeLike, precision: PrecisionName | None) -> Numerics:
        """Returns the numerics for a result of this type. Plain ones take on the precision."""
        numerics, name = self.numerics, str(dtype)
        if name in formats.COMPLEX_DTYPES:
            return numerics
        stored = name if name in formats.FLOAT_DTYPES else "float32"
        if numerics.round_result and not formats.fits(numerics.round_result, stored):
            stored = formats.promote(numerics.round_result, stored)
        is_plain = not (self.rounds or numerics.is_portable)
        return dataclasses.replace(
            numerics,
            precision=precision or numerics.precision if is_plain else numerics.precision,
            accumulator=numerics.accumulator or ("float64" if name == "float64" else None),
            out_dtype=numerics.out_dtype or stored,
        )


def as_operands(lhs: jax.Array, rhs: jax.Array, result: DTypeLike) -> list[jax.Array]:
    """Returns the operands in types that jaxconv has, given the type of the result."""
    if str(result) in formats.COMPLEX_DTYPES:
        return [lhs.astype(result), rhs.astype(result)]

    def known(array: jax.Array) -> jax.Array:
        if not jax.dtypes.issubdtype(array.dtype, jax.numpy.floating):
            array = array.astype(result)  # As `lax` does.
        return array if array.dtype.name in formats.FLOAT_DTYPES else array.astype("float32")

    return [known(lhs), known(rhs)]


def stored_as(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    if array.dtype == dtype:
        return array
    is_known = str(dtype) in formats.FLOAT_DTYPES
    return arithmetic.convert(array, str(dtype)) if is_known else array.astype(dtype)


def rounded(array: jax.Array, format: str | None) -> jax.Array:
    """Returns an operand rounded to a format, in a wider type if its own cannot hold that."""
    if format is None or formats.fits(array.dtype.name, format):
        return array
    if not formats.fits(format, array.dtype.name):
        array = arithmetic.convert(array, formats.widened(array.dtype.name))
    return round_to(array, format)
