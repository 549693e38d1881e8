"""Reads the lines that oneDNN logs under `ONEDNN_VERBOSE`, from version 1.0 on."""

import re
from collections.abc import Sequence

from jaxconv.importers import benchdnn, descriptor, onednn, tags
from jaxconv.importers.imported import Imported, Unsupported

_DRIVERS = {
    "convolution": "conv",
    "deconvolution": "deconv",
    "inner_product": "ip",
    "matmul": "matmul",
    "gemm_api": "gemm_api",
}
_DIRECTIONS = {
    "forward_training": "FWD_D",
    "forward_inference": "FWD_D",
    "backward_data": "BWD_D",
    "backward_weights": "BWD_W",
}
# These repeat or explain the line of a primitive that the program itself made.
_DIAGNOSTIC = re.compile(r"graph|info|error|warn|\w+_nested.*|\w+:(?:check|dispatch|debug.*)")
# As in src:f32:a:blocked:aBcd8b::f0, which older versions start with src_f32.
_ARRAY = re.compile(r"(src|wei|bia|dst)[:_](\w+):\w*:(\w+):([^:]*):.*?(?:_mask(\d+))?")
_SIZES = re.compile(r"(?:g|mb|b|m)\d.*|[-\d*]+x.*")
_OLD_MATMUL = re.compile(r"(?:b(\d+))?m(\d+)n(\d+)k(\d+)")
_OLD_ATTRIBUTES = {
    "post_ops": "attr-post-ops",
    "scratchpad_mode": "attr-scratchpad",
    "attr-fpmath_mode": "attr-fpmath",
}
_TAGS = {"stag": "src", "wtag": "wei", "dtag": "dst"}


def record(fields: Sequence[str]) -> tuple[str, ...] | None:
    """Returns what a line says of its problem, or None if it is about something else.

    That is its fields from the primitive's name on, with the kernel's name and the time blanked,
    so that every line about one problem gives the same record.
    """
    fields = [field.strip() for field in fields]
    start = next((i for i, field in enumerate(fields) if field in _DRIVERS), None)
    if start is None or any(map(_DIAGNOSTIC.fullmatch, fields[:start])):
        return None
    rest = fields[start + 2 :]
    end = next((i + 1 for i, field in enumerate(rest) if _SIZES.fullmatch(field)), len(rest))
    return (fields[start], *rest[:end], *([""] if rest[end:] else []))


def parse(fields: Sequence[str]) -> Imported:
    """Returns the problem in a `record`."""
    if fields[0] == "gemm_api":
        raise Unsupported("gemm_api, which is a BLAS call")
    if len(fields) < 5 or fields[-1]:
        raise ValueError(
            f"this {fields[0]} line does not end in sizes and a time; paste the whole line."
        )
    primitive, direction, memory, *attributes, text, _ = fields
    if memory.startswith("fsrc:"):
        raise Unsupported("a log from before version 1.0, which states no types")
    if "*" in text or "-" in text:
        raise Unsupported(f"{text}, whose sizes are left until it runs")
    driver, arrays = _DRIVERS[primitive], _arrays(memory)
    if old := _OLD_MATMUL.fullmatch(text):
        batch, m, n, k = (f"{old[1]}x" if old[1] else ""), *old.group(2, 3, 4)
        text = f"{batch}{m}x{k}:{batch}{k}x{n}"
    options = onednn.DEFAULTS | _attributes(" ".join(attributes))
    if driver != "matmul":
        if direction not in _DIRECTIONS:
            raise Unsupported(f"the propagation kind {direction!r}")
        options["dir"] = _DIRECTIONS[direction]
    types = [arrays[name][2] for name in _TAGS.values()]
    options["dt"] = types[0] if len(set(types)) == 1 else ":".join(types)
    if bias := arrays.get("bia"):
        options |= {"bia-dt": bias[2], "bia_mask": bias[5] or options["bia_mask"]}
    sizes = descriptor.parse(text, driver)
    for option, name in _TAGS.items():
        options[option] = _tag(option, arrays[name][4], sizes, driver)
    return onednn.problem(driver, text, options)


def _arrays(memory: str) -> dict[str, re.Match[str]]:
    """Returns the match of `_ARRAY` for each memory descriptor."""
    arrays = {}
    for word in memory.split():
        if "_fused" in word:
            raise Unsupported("a fused depthwise convolution")
        if not (match := _ARRAY.fullmatch(word)):
            raise ValueError(f"{word[:60]!r} is no memory descriptor; paste the line unchanged.")
        if match[3] == "sparse":
            raise Unsupported(f"the sparse or grouped memory {word}")
        arrays[match[1]] = match
    if missing := [name for name in _TAGS.values() if name not in arrays]:
        raise ValueError(f"{memory[:60]!r} has no {missing[0]}; paste the line unchanged.")
    return arrays


def _attributes(text: str) -> onednn.Options:
    """Returns attributes as benchdnn's options. Older versions write post_ops:'sum;relu;';."""
    text = re.sub(r"'(.*?);?'", lambda quoted: quoted[1].replace(";", "+"), text)
    pairs = (word.partition(":") for word in text.replace(";", " ").split())
    options = {_OLD_ATTRIBUTES.get(name, name): value or "true" for name, _, value in pairs}
    return {name: value for name, value in options.items() if name not in benchdnn.RUN_OPTIONS}


def _tag(option: str, tag: str, sizes: descriptor.Layer | descriptor.Matmul, driver: str) -> str:
    """Returns a logged tag if it permutes the usual axes, and "any" for a blocked one."""
    if isinstance(sizes, descriptor.Matmul):
        usual, found = (tags.order(each, "abcdefghijkl"[: len(sizes.a)]) for each in ("any", tag))
    else:
        usual, found = (tags.layer_order(option, each, sizes, driver) for each in ("any", tag))
    return "any" if found in (None, usual) else tag
