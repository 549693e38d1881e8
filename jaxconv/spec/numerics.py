"""`Numerics`: where a convolution rounds, and to what."""

import dataclasses
from typing import Any

from jaxconv.spec import checks, formats
from jaxconv.spec.formats import FORMATS

ACCUMULATE_MODES = ("fast", "exact", "sequential")
ROUNDING_MODES = ("nearest", "toward_zero", "stochastic")
PRESETS: dict[str, dict[str, Any]] = {
    "ggml_cudnn": {"operands": "float16", "round_sum": "float16", "out_dtype": "float32"},
}


@dataclasses.dataclass(frozen=True)
class Numerics:
    """The roundings of one call. Formats are JAX dtypes, their names, or "tf32".

    Attributes:
      operands: The format that x and w are rounded to first, or a pair with one for each.
        Stored as a pair; None leaves an operand as it is.
      accumulate: How products are summed. "fast" adds them in the hardware's order.
      accumulator: The type of the sum: by default float32, or float64 if x or w is.
      round_sum: A format that the sum is rounded to before the bias is added.
      round_result: A format that the result is rounded to. It must fit in `out_dtype`.
      out_dtype: The type that the result is stored in: by default x and w's promoted type.
      rounding: How `round_result` and the store round. "nearest" breaks ties to even.
      saturate: Whether those two steps clamp to the largest finite value on overflow.
    """

    operands: Any = None
    accumulate: str = "fast"
    accumulator: Any = None
    round_sum: Any = None
    round_result: Any = None
    out_dtype: Any = None
    rounding: str = "nearest"
    saturate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "operands", _operand_pair(self.operands))
        for field, to_name in (
            ("accumulator", formats.dtype_name),
            ("round_sum", formats.format_name),
            ("round_result", formats.format_name),
            ("out_dtype", formats.dtype_name),
        ):
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, to_name(field, value))
        checks.choice("accumulate", self.accumulate, ACCUMULATE_MODES)
        checks.choice("rounding", self.rounding, ROUNDING_MODES)
        if not isinstance(self.saturate, bool):
            raise TypeError(f"saturate={self.saturate!r} is not a bool; pass True or False.")
        if self.accumulate == "fast" and self.accumulator in formats.HALF_DTYPES:
            raise ValueError(
                f"accumulator={self.accumulator!r} contradicts accumulate='fast', which sums in "
                f"float32 or wider; to round the finished sum, pass round_sum={self.accumulator!r}."
            )
        if (
            self.round_result
            and self.out_dtype
            and not FORMATS[self.round_result].fits_in(FORMATS[self.out_dtype])
        ):
            raise ValueError(
                f"round_result={self.round_result!r} does not fit in out_dtype="
                f"{self.out_dtype!r}, so storing would round again; pass "
                f"out_dtype={formats.promote(self.round_result, self.out_dtype)!r}."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Numerics":
        """Another library's roundings, by name, with any fields changed.

        "ggml_cudnn" is ggml's cuDNN path: float16 operands and sum, stored as float32.
        """
        return cls(**(PRESETS[checks.choice("preset", name, PRESETS)] | changes))

    def resolved(self, x_dtype: str, w_dtype: str) -> "Numerics":
        """A copy with the accumulator and the output type filled in for these inputs."""
        accumulator = self.accumulator or formats.promote(x_dtype, w_dtype, "float32")
        operands = map(formats.after_rounding, (x_dtype, w_dtype), self.operands)
        if accumulator != "float64" and "float64" in operands:
            raise ValueError(
                f"accumulator={accumulator!r} cannot hold float64 operands; leave it out, or "
                "round the operands first with operands='float32'."
            )
        out_dtype = self.out_dtype or formats.promote(x_dtype, w_dtype)
        return dataclasses.replace(self, accumulator=accumulator, out_dtype=out_dtype)


def _operand_pair(operands: Any) -> tuple[str | None, ...]:
    pair = operands if isinstance(operands, list | tuple) else (operands, operands)
    if len(pair) != 2:
        raise ValueError(
            f"operands={operands!r} has {len(pair)} entries; pass one format, or a pair for (x, w)."
        )
    return tuple(None if each is None else formats.format_name("operands", each) for each in pair)
