"""`ContractSpec`, and the checks on `contract`'s arguments."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxconv.spec import checks, contract_types, formats, subscripts, symbolic
from jaxconv.spec.conv_arguments import addend_dtype
from jaxconv.spec.formats import Shaped
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.numerics import Numerics, check_numerics, sets_roundings
from jaxconv.spec.summation import Across, Sum


@dataclasses.dataclass(frozen=True)
class ContractSpec:
    """Static description of a contraction. Its operands a and b are called x and w here.

    Attributes:
      numerics: With the accumulator and the output type filled in.
      conjugate: Whether x and w are conjugated.
      packed_int8: Whether each int32 of x and w holds four int8 terms.
      every: If set, the result is every n-th element of the flattened output.
      across: The devices that the terms are split between.
      has_own_numerics: Whether the caller set any, so that `with_numerics` leaves them.
    """

    sum: Sum
    numerics: Numerics
    x_dtype: str
    w_dtype: str
    conjugate: tuple[bool, bool] = (False, False)
    packed_int8: bool = False
    every: int | None = None
    workspace_limit: int | None = None
    across: Across = Across()
    has_own_numerics: bool = False

    @property
    def operand_formats(self) -> tuple[str, str]:
        return self.numerics.operand_formats(self.x_dtype, self.w_dtype)

    @property
    def epilogue_dtype(self) -> str:
        """The type that alpha, beta and c are applied in."""
        return formats.widened(self.numerics.accumulator)

    @property
    def is_bitwise(self) -> bool:
        """Whether the output has the same bits on every backend, for any data."""
        return self.numerics.has_one_sum

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sum.shape(self.sum.y)

    @property
    def out_shape(self) -> tuple[int, ...]:
        whole = self.whole_shape
        return whole if self.every is None else (symbolic.ceil_div(math.prod(whole), self.every),)

    def type_of(self, name: str) -> tuple[tuple[int, ...], str]:
        """Returns the shape and dtype of "x", "w" or the whole result "y"."""
        dtype = {"x": self.x_dtype, "w": self.w_dtype, "y": self.numerics.out_dtype}[name]
        return self.sum.shape(getattr(self.sum, name)), dtype

    def replace(self, **changes: Any) -> "ContractSpec":
        return dataclasses.replace(self, **changes)

    def with_numerics(self, **changes: Any) -> "ContractSpec":
        return self.replace(numerics=dataclasses.replace(self.numerics, **changes))


def build_contract_spec(
    text: str,
    a: Shaped | None,
    b: Shaped | None,
    c: Shaped | None = None,
    *,
    conjugate_a: object = False,
    conjugate_b: object = False,
    mirror_a: object = "",
    mirror_b: object = "",
    stride: object = 1,
    padding: object = "valid",
    dilation: object = 1,
    packed_int8: object = False,
    every: object = None,
    numerics: object = Numerics(),
    workspace_limit: object = None,
    types: Sequence[contract_types.Row] = contract_types.TABLE,
) -> ContractSpec:
    """Returns the spec for `contract`'s arguments, without the axes that only broadcast."""
    arrays = {"a": a, "b": b, "c": c}
    shapes = {name: None if each is None else tuple(each.shape) for name, each in arrays.items()}
    a_dtype, b_dtype, c_dtype = (
        None if each is None else formats.read_as(str(each.dtype)) for each in (a, b, c)
    )
    if checks.boolean("packed_int8", packed_int8):
        for name, array in (("a", a), ("b", b)):
            if array is not None and array.dtype not in ("int32", "uint32"):
                raise TypeError(
                    f"packed_int8=True reads 32-bit words, but {name} has dtype {array.dtype}; "
                    "pass int32 or uint32, or int8 without packed_int8."
                )
        a_dtype = b_dtype = "int32"
    given = check_numerics(numerics)
    numerics = contract_types.resolve(a_dtype, b_dtype, c_dtype, given, types)
    terms = subscripts.parse(text, shapes)
    for name, positions in subscripts.broadcast_axes(terms, shapes).items():
        if positions:
            terms[name] = [axis for i, axis in enumerate(terms[name]) if i not in positions]
            shapes[name] = tuple(n for i, n in enumerate(shapes[name] or ()) if i not in positions)
    mirrored = {"a": mirror_a, "b": mirror_b}
    spec = ContractSpec(
        subscripts.build_sum(
            text, terms, shapes, mirrored, stride=stride, padding=padding, dilation=dilation
        ),
        numerics,
        a_dtype or numerics.accumulator,
        b_dtype or numerics.accumulator,
        (checks.boolean("conjugate_a", conjugate_a), checks.boolean("conjugate_b", conjugate_b)),
        bool(packed_int8),
        checks.optional_integer("every", every, least=1),
        checks.optional_integer("workspace_limit", workspace_limit, least=0),
        has_own_numerics=sets_roundings(given),
    )
    addend_dtype("c", c, spec.whole_shape, "the whole output's shape", formats.DTYPES)
    symbolic.check_no_limit(spec.workspace_limit, *spec.sum.sizes.values())
    if every is not None and symbolic.surely_above(math.prod(spec.whole_shape), INDEX_LIMIT):
        raise ValueError(
            f"every={every} samples an output of shape {spec.whole_shape}, too large for 32-bit "
            "indices; split it into parts of fewer than 2**31 elements."
        )
    return spec


def check_scalar(name: str, value: object, dtype: str = "complex128") -> None:
    """Raises unless the value is one number that converts to `dtype` without changing kind."""
    array: Any = value if hasattr(value, "dtype") else np.asarray(value)
    kind = "f" if str(array.dtype) in formats.STORED_FLOATS else getattr(array.dtype, "kind", "O")
    if array.shape != () or kind not in "iufc":
        shown = f" has shape {array.shape}" if array.shape else f"={value!r}"
        raise TypeError(f"{name}{shown}; pass one number.")
    kinds, needed = {"i": ("iu", "an integer"), "f": ("iuf", "a real number"), "c": ("iufc", "")}[
        np.dtype(dtype).kind
    ]
    if kind not in kinds:
        raise TypeError(f"{name}={value!r}, but the sum is {dtype}; pass {needed}.")
    if (
        dtype == "int32"
        and isinstance(array, np.ndarray | np.generic)
        and not -(2**31) <= int(array) < 2**31
    ):
        raise ValueError(f"{name}={value!r} does not fit in int32; pass a smaller integer.")


def check_needed(name: str, value: object, arrays: Mapping[str, object]) -> None:
    """Raises if alpha or beta is not zero, and an array that it multiplies is None."""
    missing = [each for each in ("ab" if name == "alpha" else "c") if arrays[each] is None]
    if missing and np.asarray(value) != 0:
        raise ValueError(
            f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} None, but {name}={value}; "
            f"pass {'them' if missing[1:] else 'it'}, or {name}=0."
        )
