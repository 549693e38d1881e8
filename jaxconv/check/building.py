"""Builds a `Problem` from flags or keyword arguments, and from arrays in files or in memory."""

import math
import re
from collections.abc import Mapping

import numpy as np

from jaxconv.check.dumps import Dump
from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import (
    OPS,
    GradientProblem,
    Keywords,
    NormProblem,
    Problem,
    quantization,
    sizing,
)
from jaxconv.check.problems.conv import PER_CHANNEL
from jaxconv.spec import checks, formats
from jaxconv.spec.quantization.recipes import SCALE_FORMATS

type Source = Dump | np.ndarray
_DTYPE_KEYS = {"x": "dtype", "a": "dtype", "w": "weight_dtype", "b": "b_dtype", "y": "out_dtype"}
_OPTIONAL = ("bias", "residual", "history")
_BROUGHT_BY = {"c": "beta", "gamma": "norm", "dy": "gradient"}
_BROUGHT_BY |= {
    name: key
    for key, roles in zip(quantization.KEYS, ("xa", "wb", "y"), strict=True)
    for name in quantization.array_names(*roles)
}
# Keys that only one kind of problem has.
_OP_WITH = {
    "subscripts": "contract",
    "output_padding": "conv_transpose",
    "history": "causal_conv",
    "history_length": "causal_conv",
}


def kind_of(base: Problem | None, keys: Keywords) -> type[Problem]:
    """Returns the kind of `base`, or else the one that `op` or the other keys name."""
    implied = (op for key, op in _OP_WITH.items() if keys.get(key) not in (None, False))
    with located("the problem"):
        kind = OPS[checks.choice("op", keys.get("op") or next(implied, "conv"), OPS)]
    if base is not None and "op" in keys and kind is not type(base):
        raise InputError(f"--op={keys['op']}, but {base.name!r} is {base.NOUN}; leave one out.")
    return kind if base is None else type(base)


def passes_of(base: Problem | None, keys: Keywords) -> list[str | None]:
    """Returns the gradients that a problem is about, or just None for its forward pass."""
    if "gradient" in keys or base is None or base.checks != ("gradients",):
        return [keys.get("gradient")]
    return [*(base.gradients or base.gradient_names() or base.shapes())]


def from_keys(base: Problem | None, keys: Keywords) -> Problem:
    """Returns one pass of `base` with these keys changed, or of a new problem of them.

    The fields of `Numerics` count as keys, and so do `op` and `gradient`.
    """
    kind, gradient = kind_of(base, keys), _one_pass(base, keys)
    given = base.definition() if base else {"name": "problem"}
    keys = kind.nested({k: v for k, v in keys.items() if k not in ("op", "gradient")}, given)
    if foreign := keys.keys() - kind.config_keys():
        nearest = checks.nearest(min(foreign), kind.config_keys(), cutoff=0.8)
        fix = f"did you mean --{nearest}?" if nearest else "leave it out."
        raise InputError(f"--{min(foreign)} does not apply to {kind.NOUN}; {fix}")
    keys = given | keys | {"checks": ["forward"], "patterns": ["normal"], "gradients": None}
    if missing := [f"--{key}" for key in kind.required_keys() if key not in keys]:
        raise InputError(f"the problem is not stated; pass a PROBLEM, or {', '.join(missing)}.")
    with located("the problem"):
        problem = kind(**keys)
        return problem if gradient is None else GradientProblem.build(problem, gradient)


def _one_pass(base: Problem | None, keys: Keywords) -> str | None:
    gradient, *others = passes_of(base, keys)
    if base is not None and others:
        raise InputError(
            f"{base.name!r} is a backward pass, with the gradients of {gradient}, "
            f"{', '.join(map(str, others))}; pass one, as in --gradient={gradient}."
        )
    return gradient


def from_arrays(
    sources: Mapping[str, Source | None], base: Problem | None = None, /, **keys: object
) -> tuple[Problem, np.ndarray]:
    """Returns a problem with its inputs, and the output "y" that a kernel gave for it.

    With no `base`, the arrays give the sizes and types that `keys` do not. A source of None says
    that the kernel has no such array. In a backward pass, "y" is the gradient, of "dy".
    """
    gradient, forward = _one_pass(base, keys), dict(sources)
    if gradient is not None:  # It has the shape and type of its array, and dy those of y.
        forward |= {"y": forward.pop("dy", None), gradient: sources.get("y")}
    for name in forward.keys() & _OPTIONAL:
        source, stated = forward[name], getattr(base, name, False)
        if source is not None or stated:
            keys[name] = source is not None and (stated or _own_dtype(name, source) or True)
    if forward.get("frequency") is not None and keys.get("activation", "snake") == "snake":
        keys["activation"] = list(PER_CHANNEL)
    if base is None:
        keys = _described(keys, {k: each for k, each in forward.items() if each is not None})
    problem = from_keys(base, keys)
    wanted = problem.shapes() | {"y": problem.output_type()}
    for name, source in sources.items():
        if source is not None and name not in wanted | problem.as_case().shapes():
            key = _BROUGHT_BY.get(name) if name in (*problem.as_case().ARRAYS, "dy") else None
            fix = f"pass --{key}" if key else "leave it out"
            raise InputError(f"--{name} is given, but the problem has no {name}; {fix}.")
    arrays = {}
    for name, each in wanted.items():
        if (source := sources.get(name)) is None:
            other = f", or --{name}=none if the kernel adds none" if name in _OPTIONAL else ""
            raise InputError(f"the problem needs {name}; pass --{name}=FILE{other}.")
        role = {"y": gradient, "dy": "y"}.get(name) or name
        with located(_place(f"d{gradient}" if name == "y" and gradient else name, source)):
            shape = problem.to_memory(name, np.broadcast_to(0, each.shape)).shape
            array = source.read(shape, each.dtype) if isinstance(source, Dump) else source
            array = _with_dtype(_with_shape(array, shape, role), each.dtype, role)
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


def _described(keys: Keywords, sources: Mapping[str, Source]) -> Keywords:
    """Returns `keys`, with those that the arrays' own shapes and types imply."""
    if "op" not in keys and sources.keys() & {"a", "b"}:
        keys = keys | {"op": "contract"}
    elif "op" not in keys and "gamma" in sources and "w" not in sources:
        keys = keys | {"op": "group_norm" if "groups" in keys else "rms_norm"}
    kind, shapes, found = kind_of(None, keys), {}, {}
    keys, quantized = _with_quantization(kind, keys, sources)
    dtype_keys = _DTYPE_KEYS | {"gamma": "gamma_dtype"}
    for name, source in sources.items():
        if (shape := _stated_shape(name, source)) is not None:
            shapes[name] = list(shape)
        if name not in dtype_keys or name not in (*kind.ARRAYS, "y") or name in quantized:
            continue
        if dtype := _own_dtype(name, source):
            found[dtype_keys[name]] = dtype
        elif dtype_keys[name] == "dtype" and "dtype" not in keys:
            raise InputError(
                f"{_place(name, source)}: the file does not say which type it holds, as .npy "
                "cannot for bfloat16 and fp8; pass --dtype."
            )
    if kind.nested(keys, {}).get("numerics", {}).get("out_dtype"):
        found.pop("out_dtype", None)
    if not issubclass(kind, NormProblem) and (dtype := found.pop("gamma_dtype", None)):
        norm = keys.get("norm", False)
        keys = keys | {"norm": norm and {"dtype": dtype} | (norm if isinstance(norm, dict) else {})}
    with located("the arrays"):
        return sizing.with_sizes(kind, shapes, found | keys)


def _with_quantization(
    kind: type[Problem], keys: Keywords, sources: Mapping[str, Source]
) -> tuple[Keywords, list[str]]:
    """Returns `keys` with what scales and zero points imply, and the arrays that are quantised."""
    if quantization.KEYS[0] not in kind.config_keys():
        return keys, []
    roles, quantized = (*kind.ARRAYS[:2], "y"), []
    for key, role in zip(quantization.KEYS, roles, strict=True):
        parts = {p: sources[n] for p in quantization.PARTS if (n := f"{role}_{p}") in sources}
        if not (parts or keys.get(key)) or role not in sources:
            continue
        quantized.append(role)
        with located(f"--{key}"):
            table = quantization.as_table(key, keys[key]) if keys.get(key) else {}
        table.setdefault("format", _own_dtype(role, sources[role]))
        if table["format"] is None:
            raise InputError(
                f"{_place(role, sources[role])}: it does not say which type it holds; pass --{key}."
            )
        for part in quantization.PARTS:
            if isinstance(table.get(part, True), bool):
                table[part] = part in parts
        if "scale" in parts and "scale_format" not in table:
            dtype = _own_dtype(f"{role}_scale", parts["scale"])
            table["scale_format"] = dtype if dtype in SCALE_FORMATS else "float32"
        whole = _stated_shape(role, sources[role])
        for part in parts.keys() - {"tensor_scale"}:
            shape = _stated_shape(f"{role}_{part}", parts[part])
            if shape is None or whole is None:
                continue
            if math.prod(shape) == 1:
                table.setdefault(f"{part}_shape", [])
            elif len(shape) == len(whole) and f"{role}_order" not in keys:
                table.setdefault(f"{part}_shape", list(shape))
            elif not table.get("block_size"):
                table["per_channel"] = True
        keys = keys | {key: table}
    return keys, quantized


def _stated_shape(name: str, source: Source) -> tuple[int, ...] | None:
    with located(_place(name, source)):
        return source.stated_shape() if isinstance(source, Dump) else source.shape


def _with_shape(array: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Reshapes an array that is flat, or that differs only in axes of size 1."""
    own, wanted = ([size for size in each if size != 1] for each in (array.shape, shape))
    if own == wanted or (array.ndim == 1 and array.size == math.prod(shape)):
        return array.reshape(shape)
    is_permuted = sorted(own) == sorted(wanted) and name in ("x", "w", "y")
    fix = f"--layout or --{name}_order" if is_permuted else "the sizes, stride and padding"
    raise ValueError(f"its shape is {array.shape}, but the problem's is {shape}; check {fix}.")


def _from_codes(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    bits = re.fullmatch(r"(?:float|u?int)([46])(?:_.*)?", dtype.name)
    if bits and (array.view(np.uint8) >> int(bits[1])).any():
        raise ValueError(
            f"it has bytes of more than {bits[1]} bits, as if its {dtype.name} values were packed; "
            "dump one value in each byte."
        )
    return array.view(dtype)


def _with_dtype(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Reinterprets the bits of a type that .npy cannot name, or converts if nothing is lost."""
    if array.dtype == dtype:
        return _from_codes(array, dtype)
    is_bits = array.dtype.name.startswith(("void", "uint", "int16"))
    is_bits &= dtype.kind not in "iu" or array.dtype.kind == "V"  # NumPy can name its integers.
    if is_bits and array.itemsize == dtype.itemsize:
        return _from_codes(array, dtype)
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
