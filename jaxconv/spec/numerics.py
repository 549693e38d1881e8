"""`Numerics`: where a convolution or a contraction rounds, and to what."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from jax.lax import DotAlgorithmPreset, Precision
from jax.typing import DTypeLike

from jaxconv.spec import checks, formats
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.spec.accumulate.modes import ACCUMULATE_MODES, AccumulateMode, AccumulateName
from jaxconv.spec.accumulate.order import SumOrder, parse_order
from jaxconv.spec.quantization.recipes import Recipe, RecipeLike, recipe_of, recipe_or_name

type RoundingName = Literal["nearest", "toward_zero", "stochastic"]
type PresetName = Literal["ggml_cudnn", "native", "fp8", "int8"]
type PrecisionName = Literal["default", "high", "highest"]
type _Name = str | Any  # A format's name, or None. `Any` spares resolved numerics a check for None.

ROUNDING_MODES: tuple[RoundingName, ...] = get_args(RoundingName.__value__)
_ACCUMULATORS = (*formats.ARITHMETIC_DTYPES, "int32", *formats.COMPLEX_DTYPES)
_OUT_DTYPES = (*formats.STORED_FLOATS, "int32", *formats.COMPLEX_DTYPES)
_ALGORITHM_FORMATS = {
    "F16_F16_F16": "float16",
    "F16_F16_F32": "float16",
    "BF16_BF16_BF16": "bfloat16",
    "BF16_BF16_F32": "bfloat16",
    "TF32_TF32_F32": "tf32",
}
# These fields may be "out_dtype", for the result's type if that is narrower than the sums'.
_FOLLOWING = ("round_sum", "round_adds", "cotangents")
PRESETS: dict[PresetName, dict[str, Any]] = {
    "ggml_cudnn": {"operands": "float16", "round_sum": "float16", "out_dtype": "float32"},
    "native": dict.fromkeys(_FOLLOWING, "out_dtype") | {"precision": "default"},
    "fp8": {"operands": "fp8", "cotangents": "fp8_e5m2"},
    "int8": {"operands": ("uint8", Recipe("int8", per_channel=True))},
}


@dataclasses.dataclass(frozen=True)
class Numerics:
    """The roundings of one call. Formats are JAX dtypes, their names, "tf32" or "xf32".

    Attributes:
      operands: The format that x and w are rounded to first, or a pair with one for each.
        Stored as a pair; None leaves an operand as it is. A recipe, such as "fp8", "mxfp4", "int8"
        or a `Recipe`, quantises it with scales, in blocks along each pass's summed axis.
      accumulate: How products are summed. "fast" adds them in the hardware's order. "winograd"
        also allows Winograd's method, which is faster still and has a wider error bound. "exact"
        rounds the true sum once. "sequential" is a scalar loop that rounds each product and each
        addition. "v100", "a100", "ada", "h100" and "b200" emulate that GPU's tensor cores. All
        but the first two give the same bits on every backend.
      accumulator: The type of the sum: by default float32, or int32 for integers. float64 and
        complex operands keep their own.
      round_sum: A format that the sum is rounded to before the bias is added.
      round_result: A format that the result is rounded to. It must fit in `out_dtype`.
      out_dtype: The type that the result is stored in: by default x and w's promoted type, or
        float32 if both are fp8, or int32 for integers.
      rounding: How `round_result` and the store round: "nearest" (ties to even), "toward_zero",
        or "stochastic", which needs a key.
      saturate: Whether `round_result` and the store clamp to the largest finite value on overflow.
      cotangents: A format or a recipe that the cotangent is rounded to, after the derivatives of
        the norm and the activation and before the backward sums.
      round_adds: A format that a convolution's value is rounded to after the bias is added, and
        again after the residual.
      precision: "default", "high" or "highest" makes a call on a GPU or TPU behave as `lax`'s with
        that precision: float32 operands may be rounded, and XLA may skip a rounding when it fuses.
      order: The order of an emulated tensor core's sums, if it is not the default `SumOrder`.

    `round_sum`, `round_adds` and `cotangents` may also be "out_dtype", for the result's type.
    """

    operands: tuple[str | None, str | None] | Any = None
    accumulate: AccumulateName = "fast"
    accumulator: _Name = None
    round_sum: _Name = None
    round_result: _Name = None
    out_dtype: _Name = None
    rounding: RoundingName = "nearest"
    saturate: bool = False
    cotangents: _Name = None
    round_adds: _Name = None
    precision: PrecisionName | None = None
    order: SumOrder | None = None

    if TYPE_CHECKING:  # The constructor takes dtypes, and `__post_init__` stores their names.

        def __init__(
            self,
            operands: RecipeLike | Sequence[RecipeLike | None] | None = ...,
            accumulate: AccumulateName = ...,
            accumulator: DTypeLike | None = ...,
            round_sum: DTypeLike | None = ...,
            round_result: DTypeLike | None = ...,
            out_dtype: DTypeLike | None = ...,
            rounding: RoundingName = ...,
            saturate: bool = ...,
            cotangents: RecipeLike | None = ...,
            round_adds: DTypeLike | None = ...,
            precision: PrecisionName | None = ...,
            order: SumOrder | Mapping[str, object] | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "operands", _operand_pair(self.operands))
        roundings = (*formats.FORMATS, "out_dtype")
        if self.cotangents is not None:
            cotangents = recipe_or_name("cotangents", self.cotangents, roundings)
            object.__setattr__(self, "cotangents", cotangents)
        for field, options in (
            ("accumulator", _ACCUMULATORS),
            ("round_sum", roundings),
            ("round_adds", roundings),
            ("round_result", tuple(formats.FORMATS)),
            ("out_dtype", _OUT_DTYPES),
        ):
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, formats.dtype_name(field, value, options))
        checks.choice("accumulate", self.accumulate, ACCUMULATE_MODES)
        checks.choice("rounding", self.rounding, ROUNDING_MODES)
        checks.boolean("saturate", self.saturate)
        object.__setattr__(self, "order", parse_order(self.order))
        if self.order and not mode_of(self).emulates_gpu:
            raise ValueError(
                f"order={self.order} is for tensor cores, and accumulate={self.accumulate!r}; "
                "pass a GPU's name, as in accumulate='h100', or leave it out."
            )
        if self.precision is not None:
            checks.choice("precision", self.precision, get_args(PrecisionName.__value__))
            if self.is_portable:
                raise ValueError(
                    f"precision={self.precision!r} lets a GPU round in its own way, which "
                    f"contradicts accumulate={self.accumulate!r}; pass precision=None."
                )
        if self.accumulator in formats.HALF_DTYPES and not mode_of(self).takes_half_accumulator:
            raise ValueError(
                f"accumulator={self.accumulator!r} contradicts accumulate={self.accumulate!r}, "
                "which sums in float32 or wider; to round the finished sum, pass "
                f"round_sum={self.accumulator!r}, and to round every step, pass "
                "accumulate='sequential'."
            )
        if (
            self.round_result
            and self.out_dtype in formats.STORED_FLOATS
            and not formats.fits(self.round_result, self.out_dtype)
        ):
            raise ValueError(
                f"round_result={self.round_result!r} does not fit in out_dtype="
                f"{self.out_dtype!r}, so storing would round again; pass "
                f"out_dtype={formats.promote(self.round_result, self.out_dtype)!r}."
            )

    @classmethod
    def preset(cls, name: PresetName, **changes: Any) -> "Numerics":
        """Returns a common set of roundings, by name, with any fields changed.

        "ggml_cudnn" is ggml's cuDNN path: float16 operands and sum, stored as float32.
        "native" rounds where `lax` and PyTorch do, whatever the types, and on a GPU or TPU compiles
        to the same library calls as `lax`.
        "fp8" scales each tensor, in e4m3 forward and with e5m2 cotangents.
        "int8" has uint8 x with a zero point, and int8 w with a scale for each output channel.
        """
        fields = PRESETS[checks.choice("preset", name, PRESETS)]
        if cls(accumulate=changes.get("accumulate", "fast")).is_portable:
            fields = fields | {"precision": None}
        return cls(**(fields | changes))

    @property
    def is_portable(self) -> bool:
        """Whether this way to sum gives the same bits on every backend."""
        return mode_of(self).is_portable

    @property
    def has_one_sum(self) -> bool:
        """Whether the sum has only one right value: it is portable, or of wrapping integers."""
        return self.is_portable or self.accumulator == "int32"

    def operand_formats(self, x_dtype: str, w_dtype: str) -> tuple[str, str]:
        """Returns the formats of x and w once they are rounded to `operands`."""
        targets = (None if recipe_of(each) else each for each in self.operands)
        x_format, w_format = map(formats.after_rounding, (x_dtype, w_dtype), targets)
        return x_format, w_format

    def unrounded(self, out_dtype: str) -> "Numerics":
        """Returns a copy whose result is only rounded to nearest, when stored in `out_dtype`."""
        return dataclasses.replace(
            self, round_result=None, out_dtype=out_dtype, rounding="nearest", saturate=False
        )

    def for_tangents(self) -> "Numerics":
        """Returns a copy that only rounds the operands and sums them, in at least 32 bits.

        For tensor cores, its `cotangents` is the format that they take a tangent in.
        """
        wide = formats.widened(self.accumulator)
        bare = Numerics(
            self.operands, self.accumulate, wide, out_dtype=wide, precision=self.precision
        )
        if not uses_tensor_cores(self):
            return bare
        narrow = tensor_cores.tangent_format(self.accumulate, unit_formats(self), self.cotangents)
        return dataclasses.replace(bare, cotangents=narrow, order=self.order)

    def resolved(self, x_dtype: str, w_dtype: str) -> "Numerics":
        """Returns a copy with the accumulator and the output type filled in for these inputs."""
        if x_dtype not in formats.FLOAT_DTYPES:
            return _following(self, None)._without_formats(formats.widened(x_dtype))
        for field, options in (
            ("accumulator", formats.ARITHMETIC_DTYPES),
            ("out_dtype", formats.STORED_FLOATS),
        ):
            formats.dtype_name(field, getattr(self, field) or "float32", options)
        accumulator = self.accumulator or formats.promote(x_dtype, w_dtype, "float32")
        operands = self.operands
        if mode_of(self).emulates_gpu:
            accumulator = self.accumulator or "float32"
            if not has_recipes(self):  # Or the formats are known only once they are applied.
                operands = self._tensor_core_operands((x_dtype, w_dtype), accumulator)
        if accumulator != "float64" and "float64" in self.operand_formats(x_dtype, w_dtype):
            raise ValueError(
                f"accumulator={accumulator!r} cannot hold float64 operands; leave it out, or "
                "round the operands first with operands='float32'."
            )
        both_fp8 = x_dtype in formats.FP8_DTYPES and w_dtype in formats.FP8_DTYPES
        out_dtype = self.out_dtype or ("float32" if both_fp8 else formats.promote(x_dtype, w_dtype))
        is_narrow = not formats.fits(formats.widened(accumulator), out_dtype)
        followed = _following(self, out_dtype if is_narrow else None)
        return dataclasses.replace(
            followed, operands=operands, accumulator=accumulator, out_dtype=out_dtype
        )

    def _tensor_core_operands(self, dtypes: Sequence[str], accumulator: str) -> list[str]:
        """Returns the format of each operand. A tensor core ignores a float32's last 13 bits."""
        names = [name or dtype for name, dtype in zip(self.operands, dtypes, strict=True)]
        unit = tensor_cores.unit_for(self.accumulate, names, accumulator)
        if self.order and (self.order.promote_every or 0) % unit.block:
            raise ValueError(
                f"promote_every={self.order.promote_every}, but {self.accumulate!r} adds "
                f"{unit.block} {names[0]} products at once; pass a multiple of {unit.block}."
            )
        return ["xf32" if name == "float32" else name for name in names]

    def _without_formats(self, dtype: str) -> "Numerics":
        """Returns the numerics of integers or complex numbers, which are never rounded."""
        plain = Numerics(accumulate=self.accumulate, accumulator=dtype, out_dtype=dtype)
        for field, value in dataclasses.asdict(self).items():
            if field != "precision" and value not in (None, getattr(plain, field)):
                raise ValueError(
                    f"{field}={value!r} does not apply to operands that are summed and stored as "
                    f"{dtype}; leave it out."
                )
        if dtype in formats.COMPLEX_DTYPES and not mode_of(self).takes_complex:
            raise NotImplementedError(
                f"accumulate={self.accumulate!r} takes no {dtype} operands; pass "
                "accumulate='sequential', or contract their real and imaginary parts."
            )
        return plain


def _following(numerics: Numerics, name: str | None) -> Numerics:
    """Returns a copy with this format in each field that is "out_dtype"."""
    fields = [field for field in _FOLLOWING if getattr(numerics, field) == "out_dtype"]
    changes: dict[str, Any] = dict.fromkeys(fields, name)
    return dataclasses.replace(numerics, **changes) if fields else numerics


def has_recipes(numerics: Numerics) -> bool:
    return any(map(recipe_of, (*numerics.operands, numerics.cotangents)))


def without_recipes(numerics: Numerics) -> Numerics:
    fields = (*numerics.operands, numerics.cotangents)
    *operands, cotangents = (None if recipe_of(each) else each for each in fields)
    return dataclasses.replace(numerics, operands=operands, cotangents=cotangents)


def in_readable_type(numerics: Numerics) -> Numerics:
    """Returns resolved numerics with the same roundings, stored in a type that tiles can have."""
    if (dtype := numerics.out_dtype) not in formats.READ_AS:
        return numerics
    last = numerics.round_result or dtype
    return dataclasses.replace(numerics, round_result=last, out_dtype=formats.READ_AS[dtype])


def first_rounding(numerics: Numerics) -> str | None:
    """Returns the format that a sum with no epilogue is rounded to first, if that is to nearest."""
    is_plain = numerics.rounding == "nearest" and not numerics.saturate
    return numerics.round_sum or (numerics.round_result or numerics.out_dtype if is_plain else None)


def names_formats(numerics: Numerics) -> bool:
    """Returns whether any field names a format or a way to round, whatever the operands are."""
    plain = Numerics(accumulate=numerics.accumulate, precision=numerics.precision)
    return _following(numerics, None) != plain


def precision_name(precision: object) -> PrecisionName:
    """Returns the name for the `precision` of one of `lax`'s equations: the higher of a pair."""
    if precision is None:
        return "default"
    pair = precision if isinstance(precision, tuple) else ()
    if not pair or not all(isinstance(each, Precision) for each in pair):
        return "highest"  # An algorithm. `operands_for` reads those that round.
    return get_args(PrecisionName.__value__)[max(each.value for each in pair)]


def mode_of(numerics: Numerics) -> AccumulateMode:
    return ACCUMULATE_MODES[numerics.accumulate]


def uses_tensor_cores(numerics: Numerics) -> bool:
    """Returns whether sums are emulated. Integers are not, as they have one result anyway."""
    return mode_of(numerics).emulates_gpu and numerics.accumulator != "int32"


def unit_formats(numerics: Numerics) -> tuple[str, str]:
    """Returns the formats that resolved numerics round a tensor core's operands to."""
    x_format, w_format = numerics.operands
    assert x_format and w_format, numerics
    return x_format, w_format


def unit_of(numerics: Numerics) -> tensor_cores.Unit:
    """Returns the tensor core that resolved numerics emulate."""
    unit = tensor_cores.find_unit(numerics.accumulate, unit_formats(numerics), numerics.accumulator)
    assert unit is not None, numerics
    return unit


def with_tangents_rounded(numerics: Numerics, *dtypes: str) -> Numerics:
    """Returns `for_tangents` numerics in which tensor cores can read operands of these types."""
    if not uses_tensor_cores(numerics):
        return numerics
    narrow = numerics.cotangents
    # The fp8 unit reads either of its formats as it is.
    own = (dtype if {dtype, narrow} <= {*tensor_cores.FP8} else narrow for dtype in dtypes)
    operands = [asked or name for asked, name in zip(numerics.operands, own, strict=True)]
    return dataclasses.replace(numerics, operands=operands)


def mode_without_products(numerics: Numerics) -> AccumulateName:
    """Returns how a bias's gradient or the like is summed. No tensor core would run it."""
    return "exact" if mode_of(numerics).emulates_gpu else numerics.accumulate


def plain_mode(numerics: Numerics) -> str:
    """Returns `accumulate` for a portable floating-point sum, and "fast" if any order will do."""
    has_order = numerics.is_portable and numerics.accumulator != "int32"
    return numerics.accumulate if has_order else "fast"


def operands_for(numerics: Numerics, precision: object) -> object:
    """Returns `numerics.operands`, or else the format that `lax`'s `precision` names.

    Any other precision is a least accuracy, which is met by not rounding at all.
    """
    name = precision.name if isinstance(precision, DotAlgorithmPreset) else precision
    if numerics.operands != (None, None) or not isinstance(name, str):
        return numerics.operands
    return _ALGORITHM_FORMATS.get(name)


def sets_roundings(numerics: Numerics) -> bool:
    """Returns whether a caller has set anything but the result's type and `lax`'s precision."""
    return numerics != Numerics(out_dtype=numerics.out_dtype, precision=numerics.precision)


def check_numerics(numerics: object) -> Numerics:
    if not isinstance(numerics, Numerics):
        raise TypeError(
            f"numerics={numerics!r} is not a Numerics; pass jaxconv.Numerics(...) or "
            "jaxconv.Numerics.preset(name)."
        )
    return numerics


def _operand_pair(operands: object) -> tuple[Recipe | str | None, ...]:
    pair = operands if isinstance(operands, list | tuple) else (operands, operands)
    if len(pair) != 2:
        raise ValueError(
            f"operands={operands!r} has {len(pair)} entries; pass one format, or a pair for (x, w)."
        )
    names = tuple(formats.FORMATS)
    return tuple(None if a is None else recipe_or_name("operands", a, names) for a in pair)
