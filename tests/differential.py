"""Compares seeded random calls, and their gradients, with PyTorch running in its own process.

    python -m tests.differential --torch_python=PATH --cases=400 --seed=0

A case is a dict that JSON can hold. Its arrays are in PyTorch's layout.
"""

import argparse
import collections
import itertools
import json
import math
import pathlib
import random
import subprocess
import sys
import tempfile

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxconv

TORCH_SIDE = pathlib.Path(__file__).parent / "fixtures/torch_differential.py"
TOLERANCE = 32  # In the units of `error`.
# Both are taken in turn. Their lengths are coprime, so that every pair comes up.
OPS = ("conv", "conv_transpose", "causal_conv", "rms_norm", "conv", "im2col", "round_to")
METHODS = (*harness.PURE_JAX, "exact")
HALF = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
CASTS = (
    ("float64", "float32"),  # PyTorch rounds twice on the way to anything narrower.
    *itertools.product(["float32"], HALF + FP8),
    *itertools.product(HALF, FP8),
)
MODES = ("zeros", "zeros", "replicate", "reflect", "circular")
SMOOTH, KINKED = (None, None, "silu", "gelu"), ("relu", "leaky_relu", ["leaky_relu", 0.2])


def random_axis(pick, longest, padding=None, mode=None):
    kernel, stride, dilation = pick([1, 2, 3, 3, 4]), pick([1, 1, 2, 3]), pick([1, 1, 2, 3])
    if padding is None:
        pair = [pick([0, 1, 2, 4, -1]), pick([0, 1, 3, -2])]
        padding = pick([pair, pair, pair, 0, 1, 2, "same", "causal"])
    return {
        "size": pick(range(1, longest + 1)),
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "modes": mode or pick(MODES),
    }


def span(axis):
    return (axis["kernel"] - 1) * axis["dilation"] + 1


def amounts(padding, **named):
    if isinstance(padding, str):
        return (named | {"valid": [0, 0]})[padding]
    return [padding] * 2 if isinstance(padding, int) else padding


def halves(total):
    return [total // 2, total - total // 2]


def sliding_axis(pick, longest, *shared):
    """An axis that PyTorch can pad: it reflects or wraps only once."""
    while True:
        axis = random_axis(pick, longest, *shared)
        size, stride = axis["size"], axis["stride"]
        needed = (math.ceil(size / stride) - 1) * stride + span(axis) - size
        pair = amounts(axis["padding"], same=halves(max(needed, 0)), causal=[span(axis) - 1, 0])
        out = (size + sum(pair) - span(axis)) // stride + 1
        most = {"reflect": size - 1, "circular": size}.get(axis["modes"], math.inf)
        if out > 0 and max(pair) <= most and size + sum(min(each, 0) for each in pair) > 0:
            return axis | {"amounts": pair, "out": out}


def transposed_axis(pick, longest, padding, _):
    while True:
        axis = random_axis(pick, (longest + 1) // 2, padding, "zeros")
        spare = span(axis) - axis["stride"]
        same = halves(spare) if spare > 0 else [0, spare]  # As the gradient of a "same" conv.
        pair = amounts(axis["padding"], same=same, causal=[0, spare])
        extra = pick(range(max(axis["stride"], axis["dilation"])))
        whole = (axis["size"] - 1) * axis["stride"] + span(axis)
        if whole > sum(max(each, 0) for each in pair):
            out = whole - sum(pair) + extra
            return axis | {"amounts": pair, "out": out, "output_padding": extra}


def stream_axis(pick):
    """Returns the axis and the lengths of its chunks."""
    axis = random_axis(pick, 1, "causal", pick(["zeros", "replicate"]))
    outputs = [pick([1, 1, 2, 4]) for _ in range(pick([2, 3]))]
    chunks = [axis["stride"] * each for each in outputs]
    history = max(span(axis) - pick([1, axis["stride"]]), 0)
    return axis | {"size": sum(chunks), "amounts": [history, 0], "out": sum(outputs)}, chunks


def random_window(pick, op, small):
    rank = pick([1, 2, 2, 3])
    longest = ((9, 5, 3) if small else (40, 14, 7))[rank - 1]
    # Half of the cases have one padding and one mode for all axes, as PyTorch's layers do.
    padding, mode = pick([(None, None), (pick([1, 2, "same", "same", "valid"]), pick(MODES))])
    make = transposed_axis if op == "conv_transpose" else sliding_axis
    axes, fields = [make(pick, longest, padding, mode) for _ in range(rank)], {}
    if op == "causal_conv":
        axes[0], fields["chunks"] = stream_axis(pick)
    fields |= {name: [axis[name] for axis in axes] for name in axes[0]}
    entries = fields["padding"][op == "causal_conv" :]  # A stream's own axis takes none.
    return fields | {"padding": padding if padding and entries else entries}


def random_epilogue(pick, shapes, channels, has_norm):
    fields = {"activation": pick(SMOOTH + KINKED)}
    if has_norm:
        # A small eps on a row that may be near zero would magnify the rounding errors.
        rows_are_long = channels > 4 and ("residual" in shapes or "w" not in shapes)
        can_be_small = rows_are_long and fields["activation"] in SMOOTH
        eps = pick([1e-12, 1e-5, 0.7] if can_be_small else [0.3, 0.7, 2.1])
        fields["norm"] = {"eps": eps, "clamp": pick([False, True])}
        shapes = shapes | {"gamma": [channels]}
    return fields | {"shapes": shapes}


def random_convolution(pick, op, small):
    fields, batch, groups = random_window(pick, op, small), pick([1, 2]), pick([1, 1, 2, 3])
    widths = [1, 2] if small else [1, 2, 3, 8, 17]
    inputs, outputs = groups * pick(widths), groups * pick(widths)
    whole, grouped = (inputs, outputs) if op == "conv_transpose" else (outputs, inputs)
    out_shape = [batch, outputs, *fields.pop("out")]
    shapes = {
        "x": [batch, inputs, *fields.pop("size")],
        "w": [whole, grouped // groups, *fields.pop("kernel")],
    }
    shapes |= pick([{}, {"bias": [outputs]}, {"bias": [outputs]}])
    shapes |= pick([{}, {"residual": out_shape}])
    fields |= random_epilogue(pick, shapes, outputs, pick([False, False, True]))
    return fields | {"groups": groups, "out_shape": out_shape}


def random_im2col(pick, small):
    fields = random_window(pick, "im2col", small)
    batch, channels = pick([1, 2]), pick([1, 2] if small else [1, 2, 5])
    shape = [batch, channels, *fields.pop("size")]
    out_shape = [batch, channels * math.prod(fields["kernel"]), *fields.pop("out")]
    return fields | {"shapes": {"x": shape}, "out_shape": out_shape}


def random_rms_norm(pick, small):
    channels = pick([1, 5, 12] if small else [1, 2, 5, 24, 96, 385])
    shape = [pick([1, 3]), channels, *(pick([1, 2, 3]) for _ in range(pick([0, 1, 2, 3])))]
    return random_epilogue(pick, {"x": shape}, channels, True) | {"out_shape": shape}


def random_case(seed, number, small=False):
    rng = random.Random(f"{seed} {number}")
    pick, op = rng.choice, OPS[number % len(OPS)]
    case = {"op": op, "number": number, "data_seed": rng.getrandbits(32)}
    if op == "round_to":
        dtype, target = pick(CASTS)
        return case | {"dtype": dtype, "format": target, "count": 40 if small else 4000}
    case["dtype"] = pick(["float64", "float64", "float32", "float32", *HALF])
    case["layout"] = pick(["channels_first", "channels_last"])
    if op == "im2col":
        return case | random_im2col(pick, small)
    if op == "rms_norm":
        return case | {"method": pick(["reference", "xla"])} | random_rms_norm(pick, small)
    return case | {"method": METHODS[number % len(METHODS)]} | random_convolution(pick, op, small)


def values_to_round(case, rng):
    """Ties, their neighbours and other values, from below the format's range to beyond it."""
    source, target, count = jnp.finfo(case["dtype"]), jnp.finfo(case["format"]), case["count"]
    exponents = rng.randint(target.minexp - 2, target.maxexp + 1, count)
    half_ulps = 2.0 ** (np.maximum(exponents, target.minexp) - target.nmant - 1)
    anywhere = rng.uniform(1, 2, count) * 2.0**exponents
    ties = (2 * (anywhere // (2 * half_ulps)) + 1) * half_ulps
    overflow = float(target.max) + 2.0 ** (target.maxexp - target.nmant - 2)
    ties = np.append(ties, [overflow, float(target.smallest_subnormal) / 2])
    near = [ties * (1 + step * float(source.eps)) for step in (-1, 0, 1)]
    values = np.concatenate([anywhere, *near])
    values *= rng.choice([-1, 1], values.size)
    return np.append(values, [0.0, -0.0, np.inf, -np.inf, np.nan])


def inputs_of(case):
    """Values of the case's dtype, held in float64. With a cotangent, gradients are compared."""
    rng = np.random.RandomState(case["data_seed"])  # Its stream is the same in every NumPy.
    if case["op"] == "round_to":
        arrays = {"x": values_to_round(case, rng)}
    else:
        shapes = case["shapes"] | {"cotangent": case["out_shape"]}
        arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    if case.get("activation") in KINKED:  # Exact sums agree on the side of zero, and often hit it.
        arrays = {name: np.round(array * 4) / 4 for name, array in arrays.items()}
    elif "w" in arrays:
        arrays["w"] /= math.sqrt(arrays["w"].size / case["out_shape"][1])
    if "chunks" in case and case["dtype"] in HALF:
        del arrays["cotangent"]  # JAX itself would add the chunks' gradients, in half precision.
    with np.errstate(over="ignore"):
        return {name: each.astype(case["dtype"]).astype(float) for name, each in arrays.items()}


def weights_last(case, w):
    if case["op"] == "conv_transpose":  # (Cin, Cout/groups, *K) to (Cout, Cin/groups, *K).
        by_group = w.reshape(case["groups"], -1, *w.shape[1:]).swapaxes(1, 2)
        w = by_group.reshape(-1, *by_group.shape[2:])
    return jnp.moveaxis(w, (0, 1), (-1, -2))


def stream(case, x, w, residual, **options):
    axis, stride = 1 + (case["layout"] == "channels_first"), case["stride"][0]
    cuts, history, ys = np.cumsum(case["chunks"])[:-1], None, []
    for index, chunk in enumerate(jnp.split(x, cuts, axis)):
        if residual is not None:
            options["residual"] = jnp.split(residual, cuts // stride, axis)[index]
        y, history = jaxconv.causal_conv(
            chunk, w, history=history, history_length=case["amounts"][0][0], **options
        )
        ys.append(y)
    return jnp.concatenate(ys, axis)


def call(case, x, w=None, bias=None, residual=None, gamma=None):
    """The case's function, on arrays in the case's layout."""
    op = case["op"]
    if op == "round_to":
        return jaxconv.round_to(x, case["format"], saturate=case["format"] == "float8_e4m3fn")
    names = ("layout", "stride", "padding", "output_padding", "dilation", "groups", "activation")
    options = {name: case[name] for name in names if name in case}
    if op == "im2col":
        return jaxconv.im2col(x, case["kernel"], padding_mode=case["modes"], **options)
    if case["method"] == "exact":
        options["numerics"] = jaxconv.Numerics(accumulate="exact")
    else:
        options["implementation"] = case["method"]
    if op == "rms_norm":
        return jaxconv.rms_norm(x, gamma, **case["norm"], **options)
    norm = None if gamma is None else jaxconv.Norm(gamma, **case["norm"])
    options |= {"bias": bias, "residual": residual, "norm": norm}
    if op == "conv_transpose":
        return jaxconv.conv_transpose(x, w, **options)
    options["padding_mode"] = case["modes"]
    return stream(case, x, w, **options) if op == "causal_conv" else jaxconv.conv(x, w, **options)


def forward(case, arrays):
    """`call`, from and to PyTorch's layout."""
    if case.get("layout") == "channels_last":
        moved = {
            name: jnp.moveaxis(arrays[name], 1, -1) for name in ("x", "residual") if name in arrays
        }
        if "w" in arrays:
            moved["w"] = weights_last(case, arrays["w"])
        y = call(case, **arrays | moved)
        if case["op"] == "im2col":  # Columns go from (*K, C) to (C, *K).
            y = y.reshape(*y.shape[:-1], -1, arrays["x"].shape[1]).swapaxes(-1, -2).reshape(y.shape)
        return jnp.moveaxis(y, -1, 1)
    y = call(case, **arrays)
    return jnp.moveaxis(y, -1, 1) if case["op"] == "im2col" else y


def results(case):
    def compute(cotangent=None, **arrays):
        if cotangent is None:
            return {"y": forward(case, arrays)}
        y, backward = jax.vjp(lambda arrays: forward(case, arrays), arrays)
        return {"y": y} | {f"d{name}": each for name, each in backward(cotangent)[0].items()}

    with jax.enable_x64(case["dtype"] == "float64"):
        arrays = {name: each.astype(case["dtype"]) for name, each in inputs_of(case).items()}
        return jax.device_get(jax.jit(compute)(**arrays))


def error(case, name, actual, expected):
    """The largest difference that one rounding to the dtype does not explain.

    Its unit is the working precision's epsilon times the array's scale. It is inf for a NaN, a
    wrong shape or dtype, or any difference where values are only moved or rounded.
    """
    if actual.shape != expected.shape or actual.dtype != case["dtype"]:
        return math.inf
    actual = actual.astype(float)
    if name == "y" and case["op"] in ("im2col", "round_to"):
        same_bits = actual.view(np.uint64) == expected.view(np.uint64)
        return 0.0 if (same_bits | np.isnan(actual) & np.isnan(expected)).all() else math.inf
    stored = jnp.finfo(case["dtype"])
    binade = 2.0 ** np.floor(np.log2(np.maximum(abs(expected), float(stored.smallest_normal))))
    excess = np.maximum(abs(actual - expected) - binade * float(stored.eps) / 2, 0).max()
    # A sum can cancel, so the scale is at least the usual size of one of that many unit terms.
    positions = math.prod(case["out_shape"]) // case["out_shape"][1]
    usual = math.sqrt(positions) if name in ("dw", "dbias", "dgamma") else 1
    epsilon = float(np.finfo("float64" if case["dtype"] == "float64" else "float32").eps)
    units = excess / (epsilon * max(abs(expected).max(), usual))
    return math.inf if np.isnan(units) else float(units)


def errors(case, expected):
    """Every convolution that the CPU kernels can run is also given to them."""
    found = [results(case)]
    is_fast_conv = "groups" in case and case["method"] != "exact"
    if is_fast_conv and case["dtype"] != "float64" and harness.HAS_CPU_KERNELS:
        found.append(results(case | {"method": "cpu"}))
    return {
        name: max(error(case, name, actual[name], expected[name]) for actual in found)
        for name in found[0] | expected
    }


def ask_torch(python, cases, reply):
    arrays = {
        f"{case['number']}/{name}": array
        for case in cases
        for name, array in inputs_of(case).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        request = pathlib.Path(folder, "request.npz")
        np.savez(request, cases=json.dumps(cases), **arrays)
        subprocess.run([python, "-E", TORCH_SIDE, request, reply], check=True)


def load(reply):
    """PyTorch's version, and each case with its results."""
    arrays = collections.defaultdict(dict)
    with np.load(reply) as file:
        for key in filter(lambda key: "/" in key, file):
            number, name = key.split("/")
            arrays[int(number)][name] = file[key]
        cases = json.loads(file["cases"].item())
        return file["version"].item(), [(case, arrays[case["number"]]) for case in cases]


def compare(pairs, flags):
    """Prints each mismatch and the largest errors, and returns the number of mismatches."""
    largest, mismatches = collections.defaultdict(list), 0
    for case, expected in pairs:
        try:
            found = errors(case, expected)
        except Exception as exception:  # One refusal or crash must not hide the later cases.
            found = {repr(exception): math.inf}
        jax.clear_caches()  # Each compiled function holds memory maps, which run out.
        largest[case["op"], case["dtype"]].append(max(found.values()))
        if wrong := {name: units for name, units in found.items() if units > TOLERANCE}:
            mismatches += 1
            again = f"--seed={flags.seed} --first={case['number']} --cases=1"
            again += " --small" * flags.small
            print(f"MISMATCH {wrong}\n  {json.dumps(case)}\n  To repeat it: {again}", flush=True)
    for (op, dtype), each in sorted(largest.items()):
        print(f"{op:15} {dtype:9} {len(each):4} cases, largest error {max(each):.2f}")
    return mismatches


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torch_python", required=True, help="A Python with PyTorch and NumPy.")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="The number of the first case.")
    parser.add_argument("--small", action="store_true", help="Arrays small enough to record.")
    parser.add_argument("--record", help="Keeps the cases and PyTorch's results in this file.")
    flags = parser.parse_args(arguments)
    if flags.cases < 1:
        parser.error("--cases must be at least 1.")
    numbers = range(flags.first, flags.first + flags.cases)
    cases = [random_case(flags.seed, number, flags.small) for number in numbers]
    with tempfile.TemporaryDirectory() as folder:
        reply = flags.record or pathlib.Path(folder, "reply.npz")
        ask_torch(flags.torch_python, cases, reply)
        version, pairs = load(reply)
    mismatches = compare(pairs, flags)
    print(f"{mismatches} of {len(pairs)} cases differ from PyTorch {version} by over {TOLERANCE}.")
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
