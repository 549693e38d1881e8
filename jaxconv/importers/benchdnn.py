"""Reads oneDNN's benchdnn command lines and shape files, as its convolution driver does."""

import itertools
import pathlib
import re
from collections.abc import Iterator

from jaxconv.check.problems import Keywords
from jaxconv.importers import descriptor, text_files
from jaxconv.importers.imported import Imported, Unsupported, attempt

_DTYPES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "s8": "int8",
    "s32": "int32",
}
_DEFAULTS = {
    "dir": "FWD_B",
    "dt": "f32",
    "bia-dt": "undef",
    "mb": "0",
    "stag": "any",
    "wtag": "any",
    "dtag": "any",
    "attr-post-ops": "",
}
# These say how benchdnn runs, and not what it computes.
_RUN_OPTIONS = {
    *("alg", "allow-enum-tags-only", "attr-scratchpad", "canonical", "check-ref-impl"),
    *("cold-cache", "cpu-isa-hints", "engine", "fast-ref", "fix-times-per-prb", "impl"),
    *("max-ms-per-prb", "mode", "mode-modifier", "perf-template", "skip-impl", "verbose"),
}
_HARMLESS = {"attr-fpmath": "strict", "attr-acc-mode": "strict", "strides": "::"}
_ACTIVATIONS = {"": "none", "relu": "relu", "gelu_erf": "gelu", "swish:1": "silu"}
_MOST_WORDS, _MOST_DEPTH = 10**6, 16


def recognises(text: str) -> bool:
    return bool(re.search(r"(?:^|[\s_\d])[io]c\d|--batch=", text))


def _words(text: str, label: str) -> list[tuple[str, str]]:
    """Returns each word after its place. A backslash continues a word that ends in a separator."""
    found: list[tuple[str, str]] = []
    joins = False
    for number, line in enumerate(text.splitlines(), start=1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            bare = word.removesuffix("\\")
            if joins and found and found[-1][1].endswith((",", "+", "_")) and bare[:1] != "-":
                found[-1] = found[-1][0], found[-1][1] + bare
            elif bare:
                found.append((f"{label}line {number}", bare))
            joins = bare != word
    return found


def _with_batches(
    text: str, folder: pathlib.Path, label: str, depth: int = 0
) -> Iterator[tuple[str, str]]:
    for where, word in _words(text, label):
        yield where, word
        if word.startswith("--batch="):
            path = folder / word.removeprefix("--batch=")
            if depth == _MOST_DEPTH or not path.is_file():
                fault = "includes itself" if path.is_file() else "is not a file"
                raise ValueError(f"{where}: {path} {fault}; check {word}.")
            inner = text_files.read(path)
            yield from _with_batches(inner, path.parent, f"{path.name}, ", depth + 1)


def read(text: str, folder: pathlib.Path) -> Iterator[Imported]:
    """Yields the problems. Options last until `--reset`, and a list gives one for each value."""
    options, driver = dict(_DEFAULTS), "--conv"
    for count, (where, word) in enumerate(_with_batches(text, folder, "")):
        name, equals, value = word.removeprefix("--").partition("=")
        if count > _MOST_WORDS:
            raise ValueError(f"there are over {_MOST_WORDS:,} words; use fewer --batch files.")
        if word == "--reset":
            options = dict(_DEFAULTS)
        elif re.fullmatch(r"-v\d+|(\S*[/\\])?benchdnn(\.exe)?", word):
            continue
        elif word.startswith("--") and not equals:
            driver = word
        elif word.startswith("--"):
            if name not in (*_RUN_OPTIONS, "batch"):
                options[name] = value or _DEFAULTS.get(name, "")
        else:
            for values in itertools.product(*(options[name].split(",") for name in _DEFAULTS)):
                chosen = options | dict(zip(_DEFAULTS, values, strict=True))
                yield attempt(where, _fields, word, driver, chosen)


def _fields(word: str, driver: str, options: dict[str, str]) -> Keywords:
    if driver != "--conv":
        raise Unsupported(f"the driver {driver}")
    fields, has_groups = descriptor.parse(word)
    for name, value in options.items():
        if name not in _DEFAULTS and value not in ("", _HARMLESS.get(name)):
            raise Unsupported(f"--{name}={value}")
    if not re.fullmatch(r"\d{1,10}", options["mb"], re.ASCII):
        raise ValueError(f"--mb={options['mb']} is not a batch size; pass an integer.")
    fields["batch"] = int(options["mb"]) or fields["batch"]
    changed = [f"{name}={options[name]}" for name in _DEFAULTS if options[name] != _DEFAULTS[name]]
    fields["name"] = " ".join([fields["name"], *changed])
    return (
        fields
        | _types(options)
        | _post_ops(options)
        | _orders(options, len(fields["size"]), has_groups)
    )


def _types(options: dict[str, str]) -> Keywords:
    direction, names = options["dir"].upper(), options["dt"].split(":")
    if direction not in ("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB"):
        raise Unsupported(f"--dir={options['dir']}")
    if len(names) not in (1, 3):
        raise ValueError(f"--dt={options['dt']}; pass one type, or SRC:WEI:DST.")
    x, w, y = names * (3 // len(names))
    is_integer = (x, w, y) == ("s8", "s8", "s32") and direction.startswith("FWD")
    floats = {name for name in _DTYPES if not name.startswith("s")}
    if not is_integer and not floats.issuperset(names):
        raise Unsupported(f"--dt={options['dt']}")
    bias = ("f64" if w == "f64" else "f32") if direction.endswith("B") else options["bia-dt"]
    if bias not in ("undef", *(("s8", "s32") if is_integer else floats)):
        raise Unsupported(f"a bias of {bias} with --dt={options['dt']}")
    return {
        "dtype": _DTYPES[x],
        "weight_dtype": _DTYPES[w],
        "bias": _DTYPES.get(bias, False),
        "numerics": {"out_dtype": _DTYPES[y]},
        "checks": ["forward" if direction.startswith("FWD") else "gradients"],
    }


def _post_ops(options: dict[str, str]) -> Keywords:
    """Returns the activation and the residual, which benchdnn calls `sum`."""
    text, y = options["attr-post-ops"], options["dt"].split(":")[-1]
    first, _, rest = text.lower().partition("+")
    has_sum = first in ("sum", "sum:1")
    last = (rest if has_sum else text.lower()).removeprefix("eltwise_")
    activation: str | list[str | float] | None = _ACTIVATIONS.get(last)
    if slope := re.fullmatch(r"relu:(-?\d{0,9}\.?\d{1,20})", last, re.ASCII):
        activation = ["leaky_relu", float(slope[1])] if float(slope[1]) else "relu"
    if activation is None or (y == "s32" and activation not in ("none", "relu")):
        raise Unsupported(f"--attr-post-ops={text}")
    return {"activation": activation, "residual": has_sum and _DTYPES[y]}


def _orders(options: dict[str, str], rank: int, has_groups: bool) -> Keywords:
    spatial = "dhw"[-rank:]
    found = {"layout": "channels_first"}
    for option, key, channels in (("stag", "x", "nc"), ("wtag", "w", "oi"), ("dtag", "y", "nc")):
        tag, plain = options[option], channels + spatial
        letters = "abcde"[: len(plain)]
        if key == "w" and has_groups:  # Then the tag has one more axis, for the group.
            order = plain if tag in ("any", "abx", f"g{plain}", "abcdef"[: len(plain) + 1]) else ""
        elif tag == "any" or sorted(tag) == sorted(plain):
            order = plain if tag == "any" else tag
        else:
            spelled = tag.replace("x", letters[2:])
            is_plain = sorted(spelled) == sorted(letters)
            order = spelled.translate(str.maketrans(letters, plain)) if is_plain else ""
        if not order:
            raise Unsupported(f"--{option}={tag}")
        found[f"{key}_order"] = order
    return found
