"""Making a case and its arrays out of what `jaxconv verify` was given."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxconv.spec import checks, formats
from jaxconv.spec.layout import parse_layout
from jaxconv.sweep import problem_flags
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError, located
from jaxconv.verify import orders
from jaxconv.verify.dumps import Dump
from jaxconv.verify.subject import Subject

_DTYPE_KEYS = {"x": "dtype", "a": "dtype", "w": "weight_dtype", "b": "b_dtype", "y": "out_dtype"}


def subject_of(
    base: Case | None, fields: dict[str, Any], dumps: Mapping[str, Dump | None]
) -> tuple[Case, Subject]:
    """With no `base`, the dumps give the sizes and types that `fields` do not.

    A dump of None says that the kernel has no such array.
    """
    if base is None:
        fields = _described(fields, dumps) | fields
    for name in dumps.keys() & {"bias", "residual"}:
        dump, stated = dumps[name], getattr(base, name, False)
        fields = fields | {name: dump is not None and (stated or _own_dtype(name, dump) or True)}
    case = problem_flags.build(base, fields)
    wanted = case.shapes() | {"y": case.output_type()}
    for name, dump in dumps.items():
        if dump is not None and name not in wanted:
            mend = "pass --beta" if name == "c" and "a" in wanted else "leave it out"
            raise ConfigError(f"--{name} is given, but the problem has no {name}; {mend}.")
    arrays = {}
    for name, shaped in wanted.items():
        if (dump := dumps.get(name)) is None:
            optional = f", or --{name}=none if the kernel adds none" * (
                name in ("bias", "residual")
            )
            raise ConfigError(f"the problem needs {name}; pass --{name}=FILE{optional}.")
        with located(f"{name} in {dump.path}"):
            shape = case.to_memory(name, np.broadcast_to(0, shaped.shape)).shape
            array = _with_shape(dump.read(shape, shaped.dtype), shape, name)
            arrays[name] = case.from_memory(name, _with_dtype(array, shaped.dtype, name))
    y = arrays.pop("y")
    return case, case.subject(arrays, y)


def _own_dtype(name: str, dump: Dump) -> str | None:
    with located(f"{name} in {dump.path}"):
        found = dump.dtype or (None if dump.kind == "raw" else dump.read().dtype.name)
    return found if found in formats.DTYPES else None


def _described(fields: Mapping[str, Any], dumps: Mapping[str, Dump | None]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    shapes = {}
    for name, key in _DTYPE_KEYS.items():
        if (dump := dumps.get(name)) is None:
            continue
        with located(f"{name} in {dump.path}"):
            if dump.kind != "raw" or dump.shape:
                shapes[name] = list(dump.shape or dump.read().shape)
            if dtype := _own_dtype(name, dump):
                found[key] = dtype
            elif key == "dtype" and key not in fields:
                raise ValueError(
                    "the file does not say which type it holds, as .npy cannot for bfloat16 and "
                    "fp8; pass --dtype."
                )
    if isinstance(numerics := fields.get("numerics"), dict) and "out_dtype" in numerics:
        found.pop("out_dtype", None)
    if shapes.keys() >= {"a", "b"}:
        if "subscripts" not in fields:
            raise ConfigError("a contraction needs its indices; pass --subscripts='ik,kj->ij'.")
        return found | {"a_shape": shapes["a"], "b_shape": shapes["b"]}
    if shapes.keys() >= {"x", "w"} and "size" not in fields:
        with located("the dumps"):
            return found | _conv_sizes(shapes["x"], shapes["w"], fields)
    return found


def _conv_sizes(x: list[int], w: list[int], fields: Mapping[str, Any]) -> dict[str, Any]:
    if len(x) != len(w) or not 3 <= len(x) <= 5:
        raise ValueError(f"x is {x} and w is {w}; each needs the same 3 to 5 axes, or :shape=.")
    layout, spatial = parse_layout(fields.get("layout", "channels_last")), "dhw"[5 - len(x) :]
    usual = orders.of_layout(layout, len(spatial))
    of_x, of_w = (
        dict(
            zip(
                orders.parse(key, fields.get(key, usual[key[0]]), usual[key[0]]), shape, strict=True
            )
        )
        for key, shape in (("x_order", x), ("w_order", w))
    )
    if of_x["c"] != of_w["i"] * checks.integer("groups", fields.get("groups", 1), least=1):
        raise ValueError(
            f"x, {x} as {''.join(of_x)}, has {of_x['c']} channels, but w, {w} as {''.join(of_w)}, "
            f"takes {of_w['i']}; check --layout, --groups and --w_order."
        )
    return {
        "batch": of_x["n"],
        "in_channels": of_x["c"],
        "out_channels": of_w["o"],
        "size": [of_x[axis] for axis in spatial],
        "kernel": [of_w[axis] for axis in spatial],
    }


def _with_shape(array: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """A flat array may be folded, and axes of size 1 come and go."""
    own, wanted = ([size for size in each if size != 1] for each in (array.shape, shape))
    if own == wanted or (array.ndim == 1 and array.size == math.prod(shape)):
        return array.reshape(shape)
    is_permuted = sorted(own) == sorted(wanted) and name in ("x", "w", "y")
    mend = f"--layout or --{name}_order" if is_permuted else "the sizes, stride and padding"
    raise ValueError(f"its shape is {array.shape}, but the problem's is {shape}; check {mend}.")


def _with_dtype(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Takes the bits that .npy could not name, or values of another type that lose nothing."""
    if array.dtype == dtype:
        return array
    is_bits = array.dtype.name.startswith(("void", "uint", "int16"))
    if is_bits and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if not is_bits and (array.dtype.kind == "c") == (dtype.kind == "c"):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            if ((converted.astype(array.dtype) == array) | (array != array)).all():
                return converted
    key = _DTYPE_KEYS.get(name)
    flag = f"pass --{key}, " if key else ""
    raise ValueError(
        f"it holds {array.dtype.name} values that are not the problem's {dtype.name}; {flag}dump "
        "the array that the kernel used, or add :dtype= if these are its bits."
    )
