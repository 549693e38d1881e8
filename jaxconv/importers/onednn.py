"""Turns a oneDNN primitive, stated as a descriptor and benchdnn's options, into a problem."""

import dataclasses
import re
import string
from collections.abc import Callable, Sequence

from jaxconv.check.problems import ContractionProblem, ConvProblem, Keywords, TransposedProblem
from jaxconv.importers import descriptor, scales, tags, text_files
from jaxconv.importers.descriptor import Layer, Matmul
from jaxconv.importers.imported import Imported, Unsupported

type Options = dict[str, str]

DRIVERS = ("conv", "deconv", "ip", "matmul")
# The options that are read. Any other is refused, unless it is empty or in `_HARMLESS`.
DEFAULTS: Options = {
    "dir": "FWD_B",
    "dt": "f32",
    "bia-dt": "undef",
    "mb": "0",
    "stag": "any",
    "wtag": "any",
    "dtag": "any",
    "attr-post-ops": "",
    "attr-fpmath": "strict",
    "bia_mask": "2",
    **dict.fromkeys(scales.OPTIONS, ""),
}
_HARMLESS = {"attr-acc-mode": "strict", "strides": "::"}
_FLOATS = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f4_e2m1": "float4_e2m1fn",
}
_INTEGERS = {"s8": "int8", "u8": "uint8", "s4": "int4", "u4": "uint4"}
_DTYPES = _FLOATS | _INTEGERS | {"s32": "int32"}
_GRADIENTS = {"BWD_D": "x", "BWD_W": "w", "BWD_WB": "w"}
_GELUS = {"gelu_erf": "gelu", "gelu_tanh": "gelu_tanh"}


def sizes(driver: str, text: str, options: Options) -> Layer | Matmul:
    """Returns the sizes in a descriptor, with the batch size of `--mb`."""
    if driver not in DRIVERS:
        raise Unsupported(f"the driver --{driver}")
    parsed, batch = descriptor.parse(text, driver), _integer("mb", options)
    if isinstance(parsed, Layer):
        return dataclasses.replace(parsed, batch=batch or parsed.batch)
    for name in ("dir", "mb"):
        if options[name] != DEFAULTS[name]:
            raise ValueError(f"--matmul takes no --{name}; put --reset before {text[:80]!r}.")
    return parsed


def changed(options: Options) -> list[str]:
    """Returns "name=value" for each option that is read and is not at its default."""
    return [f"{name}={options[name]}" for name in DEFAULTS if options[name] != DEFAULTS[name]]


def problem(driver: str, text: str, options: Options) -> Imported:
    """Returns the problem that a benchdnn driver makes of a descriptor and these options."""
    for name, value in options.items():
        if name not in DEFAULTS and value not in ("", _HARMLESS.get(name)):
            raise Unsupported(f"--{name}={value}")
    parsed = sizes(driver, text, options)
    title = parsed.name.strip('\\"') or text
    title = title if driver in ("conv", "matmul") else f"{driver} {title}"
    fields = {"name": " ".join([title, *changed(options)])}
    if isinstance(parsed, Matmul):
        return Imported(fields | _matmul(parsed, options), ContractionProblem)
    kind = TransposedProblem if driver == "deconv" else ConvProblem
    return Imported(fields | _layer(parsed, driver, options), kind)


def _layer(layer: Layer, driver: str, options: Options) -> Keywords:
    direction = options["dir"].upper()
    if direction not in ("FWD_B", "FWD_D", "FWD_I", *_GRADIENTS):
        raise Unsupported(f"--dir={options['dir']}")
    x, w, y = _types(options, is_backward=direction in _GRADIENTS)
    implied = "f64" if w == "f64" else "f32"
    bias = _bias(implied if direction.endswith("B") else options["bia-dt"], options)
    scale, activation = _post_ops(options, y)
    if scale not in (0, 1):
        raise Unsupported(f"--attr-post-ops={options['attr-post-ops']}")
    fields = layer.fields | {
        "dtype": _DTYPES[x],
        "weight_dtype": _DTYPES[w],
        "bias": bias,
        "numerics": {"out_dtype": _DTYPES[y]},
        "checks": ["gradients" if direction in _GRADIENTS else "forward"],
        "activation": activation,
        "residual": bool(scale) and _DTYPES[y],
        "layout": "channels_first",
    }
    if wanted := _GRADIENTS.get(direction):
        fields["gradients"] = ["w", "bias"] if wanted == "w" and bias else [wanted]
    for option, key in (("stag", "x_order"), ("wtag", "w_order"), ("dtag", "y_order")):
        fields[key] = tags.layer_order(option, options[option], layer, driver)
        if not fields[key]:
            raise Unsupported(f"--{option}={options[option]}")
    fields |= _math_mode(options, x, w)
    return _with_scales(fields, options, lambda: _layer_arrays(layer, driver, (x, w, y)))


def _layer_arrays(layer: Layer, driver: str, types: Sequence[str]) -> list[scales.Array]:
    kind = TransposedProblem if driver == "deconv" else ConvProblem
    plain = kind(name="", layout="channels_first", **layer.fields)
    x, w, y = (plain.spec().type_of(name)[0] for name in "xwy")
    if plain.groups > 1 and driver == "deconv":  # Its output channels lie along no one axis.
        weights = scales.Array(_DTYPES[types[1]], w, [], {})
    else:
        channels = [1, 0] if driver == "deconv" else [0, 1]
        axes = [*[0] * (plain.groups > 1), *channels, *range(2, len(w))]
        per_oc = range(1 + (plain.groups > 1))
        weights = scales.Array(_DTYPES[types[1]], w, axes, {"per_oc": per_oc})
    source, destination = (
        scales.Array(_DTYPES[name], shape, range(len(shape)), {"per_oc": [1]})
        for name, shape in ((types[0], x), (types[2], y))
    )
    return [source, weights, destination]


def _with_scales(
    fields: Keywords, options: Options, arrays: Callable[[], list[scales.Array]]
) -> Keywords:
    """Returns the fields, with the keys for any scales and zero points."""
    x, w, y = _types(options, is_backward=False)
    has_attributes = any(options[name] for name in scales.OPTIONS)
    if not has_attributes and (y == "s32" or not {x, w, y} & _INTEGERS.keys()):
        return fields
    if fields.get("gradients"):
        raise Unsupported(f"scales or zero points with --dir={options['dir']}")
    keys = scales.keys(options, arrays(), is_real=y != "s32")
    if "out_quantization" in keys:
        fields = fields | {"numerics": {}}
    # oneDNN adds these as real values, whatever their type.
    added = (name for name in ("bias", "residual") if y != "s32" and "int" in str(fields.get(name)))
    return fields | keys | dict.fromkeys(added, "float32")


def _matmul(matmul: Matmul, options: Options) -> Keywords:
    a, b, y = _types(options, is_backward=False)
    batch = string.ascii_lowercase[: len(matmul.a) - 2]
    a_sizes = dict(zip(batch + "mk", matmul.a, strict=True))
    b_sizes = dict(zip(batch + "kn", matmul.b, strict=True))
    y_sizes = {i: max(a_sizes.get(i, 0), b_sizes.get(i, 0)) for i in batch + "mn"}

    def indices(option: str, own: dict[str, int]) -> str:
        """Returns an array's indices in memory order, without those it is broadcast along."""
        if not (order := tags.order(options[option], "".join(own))):
            raise Unsupported(f"--{option}={options[option]}")
        return "".join(i for i in order if own[i] != 1 or y_sizes.get(i, 1) == 1)

    a_indices, b_indices = indices("stag", a_sizes), indices("wtag", b_sizes)
    beta, activation = _post_ops(options, y)
    fields: Keywords = {
        "subscripts": f"{a_indices},{b_indices}->{indices('dtag', y_sizes)}",
        "a_shape": [a_sizes[i] for i in a_indices],
        "b_shape": [b_sizes[i] for i in b_indices],
        "dtype": _DTYPES[a],
        "b_dtype": _DTYPES[b],
        "numerics": {"out_dtype": _DTYPES[y]},
        "beta": int(beta) if beta.is_integer() else beta,
        "bias": _bias(options["bia-dt"], options),
        "activation": activation,
    }
    if fields["bias"]:
        fields["bias_index"] = _bias_index(_integer("bia_mask", options), y_sizes)

    def array(name: str, own: dict[str, int], stored: str) -> scales.Array:
        axes = [stored.index(i) if i in stored else None for i in own]
        channels = {"per_oc": [len(own) - 1], "per_ocic": [len(own) - 2, len(own) - 1]}
        return scales.Array(_DTYPES[name], [own[i] for i in stored], axes, channels)

    sizes = (a_sizes, b_sizes, y_sizes), (a_indices, b_indices, indices("dtag", y_sizes))
    fields |= _math_mode(options, a, b)
    return _with_scales(fields, options, lambda: list(map(array, (a, b, y), *sizes)))


def _bias_index(mask: int, y_sizes: dict[str, int]) -> str:
    """Returns the index that a matmul's bias runs along. Bit i of the mask is the i-th axis."""
    masked = [index for bit, index in enumerate(y_sizes) if mask >> bit & 1]
    along = [index for index in masked if y_sizes[index] > 1]
    units = [index for index, size in y_sizes.items() if size == 1]  # These hold a single value.
    if len(along) > 1 or not (along or units):
        raise Unsupported(f"--bia_mask={mask}, a bias that is not a vector")
    return (along or units)[-1]


def _integer(name: str, options: Options) -> int:
    if not re.fullmatch(r"\d{1,18}", options[name], re.ASCII):
        raise ValueError(f"--{name}={options[name][:40]} is not an integer; pass one.")
    return int(options[name])


def _types(options: Options, *, is_backward: bool) -> list[str]:
    """Returns oneDNN's names for the types of the input, the weights and the output."""
    names = options["dt"].split(":")
    if len(names) not in (1, 3):
        raise ValueError(f"--dt={options['dt']}; pass one type, or SRC:WEI:DST.")
    x, w, y = names * (3 // len(names))
    is_known = {x, w} <= _DTYPES.keys() - {"s32"} and y in _DTYPES
    has_integers = bool({*names} - _FLOATS.keys())
    if not is_known or (has_integers and is_backward) or (y == "s32" and {x, w} & _FLOATS.keys()):
        raise Unsupported(f"--dt={options['dt']}")
    return [x, w, y]


def _bias(name: str, options: Options) -> str | bool:
    x, _, y = _types(options, is_backward=False)
    integers = ("s8", "u8", "s32") if x in _INTEGERS else ()
    if name not in ("undef", *integers, *(() if y == "s32" else _FLOATS)):
        raise Unsupported(f"a bias of {name} with --dt={options['dt']}")
    return _DTYPES.get(name, False)


def _math_mode(options: Options, *operands: str) -> Keywords:
    """Returns what `--attr-fpmath` allows. It applies to float32, and with ":true" to integers."""
    mode, _, for_integers = options["attr-fpmath"].lower().partition(":")
    if mode in ("strict", "tf32", "bf16", "f16", "any"):
        is_integer = {*operands} & _INTEGERS.keys() and for_integers not in ("", "false", "0")
        if not is_integer and (mode == "strict" or "f32" not in operands):
            return {}
        if mode == "tf32" and {*operands} == {"f32"}:
            return {"allow_tf32": True}
    raise Unsupported(f"--attr-fpmath={options['attr-fpmath']}")


def _post_ops(options: Options, y: str) -> tuple[float, str | list[str | float]]:
    """Returns the scale of the `sum`, which adds the output's old value, and the activation."""
    text = options["attr-post-ops"]
    refusal = Unsupported(f"--attr-post-ops={text}")
    steps = [step.removeprefix("eltwise_").split(":") for step in text.lower().split("+") if step]

    def numbers(given: list[str], defaults: list[float]) -> list[float]:
        parsed = [text_files.parse_number("--attr-post-ops", each) for each in given]
        return [*parsed, *defaults[len(given) :]]

    scale = 0.0
    if steps and steps[0][0] == "sum":
        _, *given = steps.pop(0)
        scale, zero_point = numbers(given[:2], [1.0, 0.0])
        if zero_point or given[2:] not in ([], [y]):
            raise refusal
    if not steps:
        return scale, "none"
    (name, *given), *later = steps
    if later or name not in ("relu", "swish", *_GELUS):
        raise refusal
    alpha, _, *output_scale = numbers(given, [0.0, 0.0, 1.0])  # None of these reads beta.
    is_relu = (name, alpha) == ("relu", 0)
    if output_scale != [1] or (name == "swish" and alpha != 1) or (y == "s32" and not is_relu):
        raise refusal
    if name == "relu":
        return scale, "relu" if is_relu else ["leaky_relu", alpha]
    return scale, _GELUS.get(name, "silu")
