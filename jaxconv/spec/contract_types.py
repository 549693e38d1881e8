"""The combinations of types that `contract` takes, which include those of Tensile's reference."""

import dataclasses
from collections.abc import Sequence

from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics, mode_of


@dataclasses.dataclass(frozen=True)
class Row:
    """One combination: a and b each have any of `operands`, and c and the result of `results`."""

    operands: tuple[str, ...]
    accumulators: tuple[str, ...]
    results: tuple[str, ...]

    def takes(self, *types: str | None) -> bool:
        """Returns whether it has these types of a, b, the accumulator, c and the result."""
        allowed = (self.operands, self.operands, self.accumulators, self.results, self.results)
        return all(name in (None, *names) for name, names in zip(types, allowed, strict=True))

    def __str__(self) -> str:
        a, accumulator, d = map(" or ".join, dataclasses.astuple(self))
        return f"a, b: {a}; accumulator: {accumulator}; c, out_dtype: {d}"


_FNUZ = tuple(name for name in formats.FP8_DTYPES if name.endswith("fnuz"))
_FP8 = tuple(name for name in formats.FP8_DTYPES if name not in _FNUZ)
TABLE = (
    *(Row((name,), (name,), (name,)) for name in ("float32", "float64", "complex64", "complex128")),
    *(Row((name,), (name, "float32"), (name, "float32")) for name in ("float16", "bfloat16")),
    *(Row(names, ("int32",), ("int32",)) for names in (("int8", "uint8"), ("int32",))),
    *(Row(names, ("float32",), (*names, "float16", "float32")) for names in (_FP8, _FNUZ)),
)
_UP_TO_FLOAT32 = tuple(name for name in formats.FLOAT_DTYPES if name != "float64")
# Other people's kernels, which jaxconv only checks, may mix these freely.
WITH_MIXED_FLOATS = (*TABLE, Row(_UP_TO_FLOAT32, ("float32",), _UP_TO_FLOAT32))
# Tensor cores have a table of their own, which decides among these.
_ON_TENSOR_CORES = Row(formats.FLOAT_DTYPES, formats.ARITHMETIC_DTYPES, _UP_TO_FLOAT32)


def resolve(
    a: str | None, b: str | None, c: str | None, numerics: Numerics, table: Sequence[Row]
) -> Numerics:
    """Returns the numerics with defaults filled in, given the dtypes of the arrays present."""
    given = {"a": a, "b": b, "accumulator": numerics.accumulator, "c": c}
    given["out_dtype"] = formats.read_as(numerics.out_dtype)
    for row in (*table, _ON_TENSOR_CORES) if mode_of(numerics).emulates_gpu else table:
        if row.takes(*given.values()):
            if a is None and b is None:
                numerics = dataclasses.replace(numerics, out_dtype=numerics.out_dtype or c)
            return numerics.resolved(a or b or row.operands[0], b or a or row.operands[0])
    shown = ", ".join(f"{name}: {dtype}" for name, dtype in given.items() if dtype)
    raise ValueError(
        "\n  ".join([f"contract does not take {shown}. Convert to one of these:", *map(str, table)])
    )
