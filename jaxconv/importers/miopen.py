"""Reads `MIOpenDriver conv` command lines, as that driver does."""

import re
from collections.abc import Iterator

from jaxconv.check.problems import Keywords
from jaxconv.importers.imported import Imported, Unsupported, attempt
from jaxconv.spec import checks

# MIOpen is built with the fnuz formats by default.
_DTYPES = {
    "conv": "float32",
    "convfp16": "float16",
    "convbfp16": "bfloat16",
    "convint8": "int8",
    "convfp8": "float8_e4m3fnuz",
    "convbfp8": "float8_e5m2fnuz",
}
# Each long name, with its short one and its default.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "spatial_dim": ("_", "2"),
    "group_count": ("g", "1"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    **{
        f"{name}_{axis}": (short, default)
        for name, shorts, default in (
            ("in", "!HW", "32"),
            ("fil", "@yx", "3"),
            ("conv_stride", "#uv", "1"),
            ("pad", "$pq", "0"),
            ("dilation", "^lj", "1"),
            ("trans_output_pad", "%YX", "0"),  # Only transposed convolutions read these.
        )
        for axis, short in zip("dhw", shorts, strict=True)
    },
}
_ONLY_AT_DEFAULT = {
    "pad_val": ("r", "0"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "in_data": ("d", ""),
    "weights": ("e", ""),
    "in_bias": ("a", ""),
    "dout_data": ("D", ""),
}
# These say how the driver runs, and not what it computes.
_RUN_FLAGS = {
    "iter": "i",
    "verify": "V",
    "verification_cache": "C",
    "time": "t",
    "wall": "w",
    "search": "s",
    "printconv": "P",
    "dump_output": "o",
    "solution": "S",
    "gpualloc": "G",
}
_SHORT = {name: short for name, (short, _) in (_FLAGS | _ONLY_AT_DEFAULT).items()} | _RUN_FLAGS
_SPELLINGS = {each: name for name, short in _SHORT.items() for each in (f"--{name}", f"-{short}")}
_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?\s+(?=\S)|^[ \t]*(?=conv\w*[ \t]+-)", re.M)


def recognises(text: str) -> bool:
    return bool(_COMMAND.search(re.sub(r"(?m)^[ \t]*#.*", "", text)))


def read(text: str) -> Iterator[Imported]:
    """Yields the command on each line of a script or a log. No other line may look like one."""
    command = ""
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        command += line.strip()
        if command.endswith("\\"):
            command = command[:-1] + " "
            continue
        line, command = command, ""
        match = None if line.startswith("#") else _COMMAND.search(line)
        if match:
            yield attempt(f"line {number}", _fields, line[match.end() :].split())
        elif not line.startswith("#") and re.search(r"^-|\s-(n|-batchsize)\s+\d", line):
            raise ValueError(
                f"line {number}, {line[:60]!r}, is no MIOpenDriver command; remove it, or start it "
                "with #."
            )


def _values(words: list[str]) -> dict[str, str]:
    values = {name: default for name, (_, default) in (_FLAGS | _ONLY_AT_DEFAULT).items()}
    for position in range(0, len(words), 2):
        flag = re.sub(r"^-['\"\\](.)['\"]?$", r"-\1", words[position])  # As a shell needs -\!.
        if flag == "#":
            break
        if flag not in _SPELLINGS:
            raise ValueError(
                f"MIOpenDriver has no flag {flag!r}; the nearest is "
                f"{checks.nearest(flag, _SPELLINGS, cutoff=0)}, and a space comes before a value."
            )
        if position + 1 == len(words):
            raise ValueError(f"{flag} has no value; add one.")
        values[_SPELLINGS[flag]] = words[position + 1]
    return values


def _fields(words: list[str]) -> Keywords:
    if words[0] not in _DTYPES:
        raise Unsupported(f"{words[0]!r} is not one of the drivers {', '.join(_DTYPES)}")
    values, dtype = _values(words[1:]), _DTYPES[words[0]]

    def number(name: str, least: int = 1) -> int:
        if not re.fullmatch(r"-?\d{1,10}", values[name], re.ASCII):
            raise ValueError(f"--{name} {values[name]!r} is not an integer; pass one.")
        return checks.integer(f"--{name}", int(values[name]), least=least)

    if checks.choice("--mode", values["mode"], ("conv", "trans")) == "trans":
        raise Unsupported("--mode trans is a transposed convolution")
    for name, (_, default) in _ONLY_AT_DEFAULT.items():
        if values[name] != default:
            raise Unsupported(f"--{name} {values[name]}")
    rank, passes = number("spatial_dim"), number("forw", least=0)
    if rank not in (2, 3) or passes > 7:
        raise ValueError(f"--spatial_dim {rank} --forw {passes}; pass 2 or 3, and 0 to 7.")
    if dtype == "int8" and passes > 1:
        raise Unsupported(f"--forw {passes} asks for gradients of integers")
    passes = passes or (1 if dtype == "int8" else 7)
    # A 2-D line may give any depth values, even a stride of 0.
    size, kernel, stride, dilation, padding = (
        [number(f"{name}_{axis}", least=int(name != "pad")) for axis in "dhw"[-rank:]]
        for name in ("in", "fil", "conv_stride", "dilation", "pad")
    )
    pad_mode = checks.choice("--pad_mode", values["pad_mode"], ("default", "same", "valid"))
    # The driver drops the mode for a dilated kernel, and its "same" drops an odd element.
    if pad_mode != "default" and 1 in (max(dilation), max(kernel)):
        padding = [
            max(taps - (length % step or step), 0) // 2 * (pad_mode == "same")
            for length, taps, step in zip(size, kernel, stride, strict=True)
        ]
    batch, inputs, outputs = map(number, ("batchsize", "in_channels", "out_channels"))
    shapes = ("x".join(map(str, each)) for each in ([batch, inputs, *size], [outputs, *kernel]))
    return {
        "name": "{} x={} w={}".format(words[0], *shapes),
        "batch": batch,
        "in_channels": inputs,
        "out_channels": outputs,
        "groups": max(number("group_count", least=0), 1),
        "size": size,
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "dtype": dtype,
        "bias": number("bias", least=0) > 0,
        "numerics": {} if dtype == "int8" else {"out_dtype": dtype},
        "checks": [name for name, bits in (("forward", 1), ("gradients", 6)) if passes & bits],
        "layout": "channels_first",
        **_orders(values, rank),
    }


def _orders(values: dict[str, str], rank: int) -> dict[str, str]:
    """Returns the axis orders. In MIOpen's filter layouts, N is the output channels."""
    known = ("NCHW", "NHWC", "CHWN") if rank == 2 else ("NCDHW", "NDHWC")
    x, w, y = (
        checks.choice(f"--{name}", values[name].upper() or known[0], known).lower()
        for name in ("in_layout", "fil_layout", "out_layout")
    )
    return {"x_order": x, "w_order": w.replace("n", "o").replace("c", "i"), "y_order": y}
