"""What would make a call faster on a GPU or TPU, for `explain`."""

from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.xla import hardware, strategies

_PRESET = "numerics=Numerics.preset('native') rounds where lax does, and costs what lax does"
_FUSION = "XLA_FLAGS=--xla_gpu_experimental_enable_conv_fusion=true"


def is_widened(spec: ConvSpec, platform: str) -> bool:
    """Returns whether XLA converts the half-precision operands of "xla", to get float32 sums."""
    is_fast = not spec.numerics.is_portable and spec.numerics.accumulator == "float32"
    is_half = is_fast and formats.half_dtype(*spec.operand_formats) is not None
    return is_half and strategies.asks_library_for_wide_sums(spec, platform)


def for_call(spec: ConvSpec, platform: str, implementation: str | None) -> tuple[str, ...]:
    """Returns a sentence for each change of the numerics or the flags that would help."""
    numerics = spec.numerics
    is_tuned = implementation in ("xla", "pallas") and platform in hardware.ACCELERATORS
    if not is_tuned or numerics.is_portable or numerics.accumulator != "float32":
        return ()
    if numerics.precision:
        return ()
    if (half := formats.half_dtype(*spec.operand_formats)) is None:
        narrow = "'tf32' or 'bfloat16'" if platform == "cuda" else "'bfloat16'"
        return (f"operands={narrow} would use the tensor cores", _PRESET)
    found = []
    if implementation == "xla" and is_widened(spec, platform):
        found.append(f"round_sum={half!r} would keep the operands in {half}, at one more rounding")
        if platform == "cuda":
            found.append(f"{_FUSION} may do so with no more rounding, from JAX 0.12")
    if formats.half_dtype(spec.cotangent_format, *spec.operand_formats) is None:
        found.append(f"cotangents={half!r} would save two thirds or more of the backward sums")
    return (*found, _PRESET) if found else ()
