"""`jaxconv verify`, for arrays in Python."""

import re
from typing import Any

import jax
import numpy as np

from jaxconv.check import building, tensors
from jaxconv.check.errors import InputError
from jaxconv.check.judge import Judge
from jaxconv.check.problems import OPS, quantization
from jaxconv.check.verdict import Verdict
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import split_per_channel
from jaxconv.spec.norm import Norm
from jaxconv.spec.quantization.scales import with_rank

_OTHER_ARRAYS = (
    "residual",
    "gamma",
    "frequency",
    "history",
    "c",
    "dy",
    *quantization.array_names(*"xwaby"),
)
_OPERANDS = {OPS["contract"]: ("a", "b")}
_OPERANDS |= dict.fromkeys((OPS["rms_norm"], OPS["group_norm"]), ("x", "gamma"))


def verify(x: Any, w: Any, y: Any, bias: Any = None, **options: Any) -> Verdict:
    """Returns whether y is a right result, and if it is not, why.

    The arrays may be NumPy's, JAX's or PyTorch's. x, w and y may be `Quantized`. The verdict has
    `ok`, `cause`, `failed_test` and `is_conclusive`, and `str` gives its report.

    Args:
      x, w: The operands: a and b for a contraction, and x and gamma for a norm. One that the pass
        does not read may be None. A group norm's beta is `bias`.
      y: The kernel's output. In a backward pass, that is the gradient.
      options: Those of the function, and any flag of `jaxconv verify`. Among them:
        op: "conv", "conv_transpose", "causal_conv", "causal_conv_transpose", "rms_norm",
          "group_norm", "im2col" or "contract". By default it is "conv", or a matrix product if x
          and w have two axes.
        gradient: The array whose gradient y is, such as "x", "w" or "bias". It needs `dy`.
        gpu: The GPU whose tensor cores the kernel uses, such as "h100". The verdict's `match` is
          then the unit and the order that give y's bits, if one is found.
        x_scale, w_zero_point, y_scale and the like: The parts of an array that is no `Quantized`.
        samples: How many positions to check. By default all, if that is quick.

    Raises:
      ValueError, TypeError: The arrays and options do not make a problem.
    """
    if isinstance(norm := options.get("norm"), Norm):
        options |= {"gamma": norm.gamma, "norm": {"eps": norm.eps, "clamp": norm.clamp}}
    options["activation"], frequency = split_per_channel(options.get("activation"))
    options.setdefault("frequency", frequency)
    options = {name: value for name, value in options.items() if value is not None}
    if (key := options.pop("key", None)) is not None:
        high, low = map(int, jax.random.key_data(key))
        options["seed"] = high << 32 | low
    for name in (each for each in options if each.endswith("dtype")):
        value = str(options[name]).removeprefix("torch.")
        options[name] = value if value in formats.FORMATS else np.dtype(options[name]).name
    samples = checks.optional_integer("samples", options.pop("samples", None), least=1)
    is_matrix = [np.ndim(each) == 2 for each in (x, w) if each is not None]
    if options.get("op", "contract") == "contract" and is_matrix and all(is_matrix):
        options.setdefault("subscripts", "ik,kj->ij")
    try:
        names = _OPERANDS.get(building.kind_of(None, _flagged(options)), ("x", "w"))
        if options.get("gradient") in ("x", "w"):
            options["gradient"] = names["xw".index(options["gradient"])]
        given = dict(zip((*names, "y", "bias"), (x, w, y, bias), strict=True))
        given = {name: options.pop(name, None) for name in _OTHER_ARRAYS} | given
        if isinstance(history := given["history"], Quantized):
            given["history"] = history.values
        for key, role in zip(quantization.KEYS, (*names, "y"), strict=True):
            if isinstance(q := given[role], Quantized):
                given |= _apart(q, role)
                blocks = {} if q.block_size is None else {"block_size": q.block_size}
                stated = quantization.as_table(
                    key, options.get(key, {"format": str(q.values.dtype)})
                )
                options[key] = stated | blocks
        arrays = {name: _as_numpy(name, each) for name, each in given.items() if each is not None}
        problem, output = building.from_arrays(arrays, **options)
    except InputError as error:
        raise ValueError(_as_keywords(str(error))) from None
    return Judge(problem, problem.sampled_rows(samples)).verdict(output)


def assert_verified(x: Any, w: Any, y: Any, bias: Any = None, **options: Any) -> None:
    """Raises AssertionError, with the report, unless `verify` finds that y is right."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if not (verdict := verify(x, w, y, bias, **options)).ok:
        raise AssertionError(str(verdict))


def _apart(q: Quantized, role: str) -> dict[str, Any]:
    """Returns the arrays of a `Quantized` by name, each with all its axes."""
    parts = {name: getattr(q, name) for name in quantization.PARTS if getattr(q, name) is not None}
    parts = {name: _as_numpy(f"{role}.{name}", each) for name, each in parts.items()}
    if role == "y" and "tensor_scale" in parts:
        parts["scale"] = parts["scale"].astype(np.float32) * parts.pop("tensor_scale")
    shaped = {k: v.reshape(with_rank(v.shape, q.ndim)) for k, v in parts.items()}
    return {role: q.values} | {f"{role}_{name}": each for name, each in shaped.items()}


def _flagged(options: dict[str, Any]) -> dict[str, Any]:
    return {name: name in _OTHER_ARRAYS or value for name, value in options.items()}


def _as_numpy(name: str, value: object) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is being traced; call verify outside jit, grad and vmap.")
    array = tensors.to_numpy(value)
    if array.dtype == np.int64 and name.endswith("zero_point"):
        return array
    if isinstance(value, float) or (isinstance(value, int) and name.endswith("scale")):
        return array.astype(np.float32)
    formats.dtype_name(f"{name}'s dtype", array.dtype, formats.DTYPES)
    return array


def _as_keywords(message: str) -> str:
    """Rewords a message about flags and files for a caller who passed keywords and arrays."""
    message = re.sub(
        r"=FILE|, or :shape=|a PROBLEM, or |, or add :dtype= if these are its bits", "", message
    )
    return re.sub(r"--(\w+)=?", r"\1=", message).replace("dump the array", "pass the array")
