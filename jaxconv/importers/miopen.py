"""Reads MIOpenDriver's convolution and fusion commands, as that driver does."""

import re
from collections.abc import Sequence

from jaxconv.check.problems import ConvProblem, Keywords, TransposedProblem
from jaxconv.importers import miopen_flags, text_files
from jaxconv.importers.imported import Imported, Unsupported
from jaxconv.importers.miopen_flags import Flags
from jaxconv.spec import checks

# By the end of a driver's name. MIOpen is built with the fnuz formats by default.
_DTYPES = {
    "": "float32",
    "fp32": "float32",
    "fp16": "float16",
    "bfp16": "bfloat16",
    "int8": "int8",
    "fp8": "float8_e4m3fnuz",
    "bfp8": "float8_e5m2fnuz",
}
_DRIVER = re.compile(rf"(conv|CBAInfer|CAInfer|)({'|'.join(_DTYPES)})")
_FORWARD, _DATA, _WEIGHTS = 1, 2, 4  # The bits of --forw.
_PASSES = {"fwd": _FORWARD, "bwd": _DATA, "wrw": _WEIGHTS}
# Whether each --fusion_mode has a bias, and an activation. The others have a batch norm.
_FUSIONS = {4: (True, True), 5: (False, True), 6: (True, False)}


def parse(words: Sequence[str], *, is_logged: bool) -> Imported | None:
    """Returns a command's problem, or None if MIOpen logged it for another kind of layer."""
    name, *arguments = words or [""]
    if is_logged and name == "-J":  # MIOpen logs some fusions without a driver's name.
        name, arguments = "", list(words)
    driver = _DRIVER.fullmatch(name)
    if driver and driver[1] == "conv":
        return _convolution(name, _DTYPES[driver[2]], arguments, is_logged)
    if driver and (driver[1] or is_logged):
        return _fusion(name or "CBAInfer", _DTYPES[driver[2]], arguments)
    if is_logged and not name.startswith(("conv", "gemm", "CBAInfer", "CAInfer")):
        return None
    raise Unsupported(
        f"{name[:40]!r} is not one of the drivers conv, CBAInfer and CAInfer, which may end in "
        f"{', '.join(filter(None, _DTYPES))}"
    )


def _convolution(driver: str, dtype: str, words: Sequence[str], is_logged: bool) -> Imported:
    flags = Flags(miopen_flags.CONV, words)
    is_transposed = checks.choice("--mode", flags["mode"], ("conv", "trans")) == "trans"
    fields = _layer(flags, dtype, is_transposed)
    fields["bias"] = flags.integer("bias", least=0) > 0
    if is_transposed:
        fields["output_padding"] = flags.per_axis("trans_output_pad", least=0)
        if is_logged:  # The log's -k is one group's channels, though the driver's is all of them.
            fields["out_channels"] *= fields["groups"]
    fields["name"] = _name(f"{driver} trans" if is_transposed else driver, fields)
    if flags.integer("math_type", least=-1, most=1) == 0 and dtype == "float32":
        fields["allow_tf32"] = True
    passes = flags.integer("forw", least=0, most=7)
    if dtype == "int8" and passes > _FORWARD:
        raise Unsupported(f"--forw {passes} asks for gradients of integers")
    passes = passes or (_FORWARD if dtype == "int8" else _FORWARD | _DATA | _WEIGHTS)
    asked = {"forward": _FORWARD, "gradients": _DATA | _WEIGHTS}
    fields["checks"] = [check for check, bits in asked.items() if passes & bits]
    if bool(passes & _DATA) != bool(passes & _WEIGHTS):
        # The driver computes the bias's gradient in either backward pass.
        fields["gradients"] = ["x" if passes & _DATA else "w"]
        if fields["bias"]:
            fields["gradients"].append("bias")
    direction = "+".join(name for name, bit in _PASSES.items() if passes & bit)
    kind = TransposedProblem if is_transposed else ConvProblem
    return Imported(fields, kind, "" if direction in ("fwd", "fwd+bwd+wrw") else direction)


def _fusion(driver: str, dtype: str, words: Sequence[str]) -> Imported:
    table = miopen_flags.FUSION
    if driver.startswith("CAInfer"):
        table = table | {"fusion_mode": ("J", "5")}
    flags = Flags(table, words)
    mode = flags.integer("fusion_mode", least=0, most=6)
    if mode not in _FUSIONS:
        raise Unsupported(f"--fusion_mode {mode} has a batch normalization")
    has_bias, has_activation = _FUSIONS[mode]
    fields = _layer(flags, dtype, is_transposed=False)
    activation = _activation(flags) if has_activation else "none"
    return Imported(
        fields | {"name": _name(driver, fields), "bias": has_bias, "activation": activation}
    )


def _activation(flags: Flags) -> str | list[str | float]:
    match flags.integer("activMode", least=0):
        case 0:
            return "none"
        case 3:
            return "relu"
        case 8:
            return ["leaky_relu", text_files.parse_number("--alpha", flags["alpha"])]
    raise Unsupported(f"--activMode {flags['activMode']}")


def _name(driver: str, fields: Keywords) -> str:
    x = fields["batch"], fields["in_channels"], *fields["size"]
    w = fields["out_channels"], *fields["kernel"]
    return f"{driver} x={'x'.join(map(str, x))} w={'x'.join(map(str, w))}"


def _layer(flags: Flags, dtype: str, is_transposed: bool) -> Keywords:
    """Returns the sizes, types and axis orders, which all the drivers state alike."""
    size, kernel, stride, dilation = map(flags.per_axis, ("in", "fil", "conv_stride", "dilation"))
    padding = flags.per_axis("pad", least=0)
    pad_mode = checks.choice("--pad_mode", flags["pad_mode"], ("default", "same", "valid", "conv"))
    # The driver drops the mode for a dilated kernel, and its "same" drops an odd element.
    if pad_mode in ("same", "valid") and not is_transposed and 1 in (max(dilation), max(kernel)):
        padding = [
            max(taps - (length % step or step), 0) // 2 * (pad_mode == "same")
            for length, taps, step in zip(size, kernel, stride, strict=True)
        ]
    known = ("NCHW", "NHWC", "CHWN") if len(size) == 2 else ("NCDHW", "NDHWC")
    x, w, y = (
        checks.choice(f"--{name}", flags[name].upper() or known[0], known).lower()
        for name in ("in_layout", "fil_layout", "out_layout")
    )
    return {
        "batch": flags.integer("batchsize"),
        "in_channels": flags.integer("in_channels"),
        "out_channels": flags.integer("out_channels"),
        "groups": max(flags.integer("group_count", least=0), 1),
        "size": size,
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "dtype": dtype,
        "numerics": {} if dtype == "int8" else {"out_dtype": dtype},
        "layout": "channels_first",
        "x_order": x,
        # A filter's N is its output channels, or a transposed layer's input channels.
        "w_order": w.translate(str.maketrans("nc", "io" if is_transposed else "oi")),
        "y_order": y,
    }
