"""Builds a `Problem` from flags or keyword arguments, and from arrays in files or in memory."""

import math
from collections.abc import Mapping

import numpy as np

from jaxconv.check import orders
from jaxconv.check.dumps import Dump
from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import ContractionProblem, ConvProblem, Keywords, Problem
from jaxconv.spec import checks, formats
from jaxconv.spec.layout import parse_layout

type Source = Dump | np.ndarray
_DTYPE_KEYS = {"x": "dtype", "a": "dtype", "w": "weight_dtype", "b": "b_dtype", "y": "out_dtype"}
_OPTIONAL = ("bias", "residual")
_BROUGHT_BY = {"c": "beta", "gamma": "norm"}


def from_keys(base: Problem | None, keys: Keywords) -> Problem:
    """Returns the forward pass of `base` with these keys changed, or a new problem of them.

    The fields of `Numerics` count as keys.
    """
    if base is not None and base.checks == ("gradients",):
        raise InputError(
            f"{base.name!r} is a backward pass, and only forward outputs are read or written here; "
            "check gradients with `jaxconv sweep`."
        )
    kind = type(base) if base else ContractionProblem if "subscripts" in keys else ConvProblem
    given = base.definition() if base else {"name": "problem"}
    keys = kind.nested(keys, given)
    if foreign := keys.keys() - kind.config_keys():
        raise InputError(f"--{min(foreign)} does not apply to {kind.NOUN}; leave it out.")
    keys = given | keys | {"checks": ["forward"], "patterns": ["normal"]}
    if missing := [f"--{key}" for key in kind.required_keys() if key not in keys]:
        raise InputError(f"the problem is not stated; pass a PROBLEM, or {', '.join(missing)}.")
    with located("the problem"):
        return kind(**keys)


def from_arrays(
    sources: Mapping[str, Source | None], base: Problem | None = None, /, **keys: object
) -> tuple[Problem, np.ndarray]:
    """Returns a problem with its inputs, and the output "y" that a kernel gave for it.

    With no `base`, the arrays give the sizes and types that `keys` do not. A source of None says
    that the kernel has no such array.
    """
    if base is None:
        keys = _described(keys, sources) | keys
    for name in sources.keys() & _OPTIONAL:
        source, stated = sources[name], getattr(base, name, False)
        keys[name] = source is not None and (stated or _own_dtype(name, source) or True)
    problem = from_keys(base, keys)
    wanted = problem.shapes() | {"y": problem.output_type()}
    for name, source in sources.items():
        if source is not None and name not in wanted:
            key = _BROUGHT_BY.get(name) if name in problem.ARRAYS else None
            fix = f"pass --{key}" if key else "leave it out"
            raise InputError(f"--{name} is given, but the problem has no {name}; {fix}.")
    arrays = {}
    for name, each in wanted.items():
        if (source := sources.get(name)) is None:
            other = f", or --{name}=none if the kernel adds none" if name in _OPTIONAL else ""
            raise InputError(f"the problem needs {name}; pass --{name}=FILE{other}.")
        with located(_place(name, source)):
            shape = problem.to_memory(name, np.broadcast_to(0, each.shape)).shape
            array = source.read(shape, each.dtype) if isinstance(source, Dump) else source
            array = _with_dtype(_with_shape(array, shape, name), each.dtype, name)
            arrays[name] = problem.from_memory(name, array)
    y = arrays.pop("y")
    return problem.with_arrays(arrays), y


def _place(name: str, source: Source) -> str:
    return f"{name} in {source.path}" if isinstance(source, Dump) else name


def _own_dtype(name: str, source: Source) -> str | None:
    """Returns the type that a source states, if jaxconv has that type."""
    with located(_place(name, source)):
        found = source.stated_dtype() if isinstance(source, Dump) else source.dtype.name
    return found if found in formats.DTYPES else None


def _described(keys: Keywords, sources: Mapping[str, Source | None]) -> Keywords:
    """Returns the keys that the arrays' own shapes and types imply."""
    found: Keywords = {}
    shapes = {}
    for name, key in _DTYPE_KEYS.items():
        if (source := sources.get(name)) is None:
            continue
        with located(_place(name, source)):
            shape = source.stated_shape() if isinstance(source, Dump) else source.shape
        if shape is not None:
            shapes[name] = list(shape)
        if dtype := _own_dtype(name, source):
            found[key] = dtype
        elif key == "dtype" and key not in keys:
            raise InputError(
                f"{_place(name, source)}: the file does not say which type it holds, as .npy "
                "cannot for bfloat16 and fp8; pass --dtype."
            )
    if isinstance(numerics := keys.get("numerics"), dict) and "out_dtype" in numerics:
        found.pop("out_dtype", None)
    if shapes.keys() >= {"a", "b"}:
        if "subscripts" not in keys:
            raise InputError("a contraction needs its indices; pass --subscripts='ik,kj->ij'.")
        return found | {"a_shape": shapes["a"], "b_shape": shapes["b"]}
    if shapes.keys() >= {"x", "w"} and "size" not in keys:
        with located("the dumps"):
            return found | _conv_sizes(shapes["x"], shapes["w"], keys)
    return found


def _conv_sizes(x: list[int], w: list[int], keys: Keywords) -> Keywords:
    if len(x) != len(w) or not 3 <= len(x) <= 5:
        raise ValueError(f"x is {x} and w is {w}; each needs the same 3 to 5 axes, or :shape=.")
    layout, spatial = parse_layout(keys.get("layout", "channels_last")), "dhw"[5 - len(x) :]
    usual = orders.of_layout(layout, len(spatial))

    def by_axis(name: str, shape: list[int]) -> dict[str, int]:
        order = orders.parse(f"{name}_order", keys.get(f"{name}_order", usual[name]), usual[name])
        return dict(zip(order, shape, strict=True))

    of_x, of_w = by_axis("x", x), by_axis("w", w)
    if of_x["c"] != of_w["i"] * checks.integer("groups", keys.get("groups", 1), least=1):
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
    """Reshapes an array that is flat, or that differs only in axes of size 1."""
    own, wanted = ([size for size in each if size != 1] for each in (array.shape, shape))
    if own == wanted or (array.ndim == 1 and array.size == math.prod(shape)):
        return array.reshape(shape)
    is_permuted = sorted(own) == sorted(wanted) and name in ("x", "w", "y")
    fix = f"--layout or --{name}_order" if is_permuted else "the sizes, stride and padding"
    raise ValueError(f"its shape is {array.shape}, but the problem's is {shape}; check {fix}.")


def _with_dtype(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Reinterprets the bits of a type that .npy cannot name, or converts if nothing is lost."""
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
