"""Reads benchdnn's `--attr-scales` and `--attr-zero-points` into a problem's keys."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxconv.check.problems import Keywords, quantization
from jaxconv.importers import text_files
from jaxconv.importers.imported import Unsupported

OPTIONS = {"attr-scales": "scale", "attr-zero-points": "zero_point"}
ARGUMENTS = ("src", "wei", "dst")
_SCALE_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_SCALE_TYPES |= {"e8m0": "float8_e8m0fnu", "f8_e4m3": "float8_e4m3fn"}
_ZERO_POINT_TYPES = ("s32", "s8", "u8", "s4", "u4")


class Array(NamedTuple):
    """One of a primitive's arrays.

    Attributes:
      axes: For each of oneDNN's axes, its place in `shape`, or None if it has been dropped.
      channels: Those of oneDNN's axes that `per_oc` and `per_ocic` stand for.
    """

    dtype: str
    shape: Sequence[int]
    axes: Sequence[int | None]
    channels: Mapping[str, Sequence[int]]


def _varied_axes(policy: str, array: Array) -> Sequence[int] | None:
    """Returns those of oneDNN's axes that a policy has a value for each index of."""
    count = len(array.axes)
    if policy.isdecimal() and len(policy) < 5:  # A log gives a mask.
        return [axis for axis in range(count) if int(policy) >> axis & 1]
    if named := re.fullmatch(r"per_dim_(\d|01)", policy):
        return [int(digit) for digit in named[1] if int(digit) < count]
    return {"common": (), "host_scalar": (), "per_tensor": range(count), **array.channels}.get(
        policy
    )


def _fields(option: str, entry: str, array: Array) -> Keywords:
    """Returns what an entry such as "wei:per_ocic:bf16:32x1" adds to its argument's table."""
    part, refusal = OPTIONS[option], Unsupported(f"--{option}={entry}")
    policy, *rest = entry.rstrip("*").split(":")[1:] or ["common"]
    if (varied := _varied_axes(policy, array)) is None:
        raise refusal
    fields: Keywords = {part: True}
    if rest and re.fullmatch(r"[-+.\d][-+.\de]*", rest[0]):
        number = text_files.parse_number(f"--{option}", rest.pop(0))
        if part == "zero_point" and not number.is_integer():
            raise ValueError(f"--{option}={entry}; a zero point is an integer.")
        if not varied:  # For the others, older versions give only the first of many values.
            fields[part] = number if part == "scale" else int(number)
    if rest and part == "scale" and rest[0] in _SCALE_TYPES:
        fields["scale_format"] = _SCALE_TYPES[rest.pop(0)]
    elif rest and (part == "scale" or rest.pop(0) not in _ZERO_POINT_TYPES):
        raise refusal
    if fields.get("scale_format") == "float8_e4m3fn":
        fields["tensor_scale"] = False
    groups = rest.pop(0).split("x") if rest else []
    if rest or not all(re.fullmatch(r"[1-9]\d{0,5}", each) for each in groups):
        raise refusal
    steps = dict(zip(range(len(array.axes))[::-1], map(int, groups[::-1]), strict=False))
    if len(sizes := {*steps.values()} - {1}) > 1:
        raise refusal
    shape = [1] * len(array.shape)
    for axis in varied:
        if (place := array.axes[axis]) is not None:
            shape[place] = -(-array.shape[place] // steps.get(axis, 1))
    return fields | {f"{part}_shape": shape} | ({"block_size": min(sizes)} if sizes else {})


def keys(options: Mapping[str, str], arrays: Sequence[Array], is_real: bool) -> Keywords:
    """Returns the `quantization.KEYS` for the source, the weights and the destination.

    With `is_real`, integers are converted to floats or requantised even if they have no scale.
    """
    tables: dict[str, Keywords] = {name: {} for name in ARGUMENTS}
    for option in OPTIONS:
        for entry in filter(None, options[option].lower().split("+")):
            name = entry.split(":")[0].replace("src0", "src")
            if name not in tables:
                raise Unsupported(f"--{option}={entry}")
            own = _fields(option, entry, array := arrays[ARGUMENTS.index(name)])
            is_narrow = array.dtype.startswith(("float8", "float4", "int8", "int4", "uint"))
            has_other_blocks = len({t.get("block_size") for t in (own, tables[name])} - {None}) > 1
            if not is_narrow or has_other_blocks or (OPTIONS[option] == "scale" and not is_real):
                raise Unsupported(f"--{option}={entry} with --dt={options['dt']}")
            tables[name] |= own
    found = {}
    for key, table, array in zip(quantization.KEYS, tables.values(), arrays, strict=True):
        if table or (is_real and "int" in array.dtype):
            plain = {"format": array.dtype, "scale": 1 if is_real else False, "zero_point": False}
            found[key] = plain | table
    return found
