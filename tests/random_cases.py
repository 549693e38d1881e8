"""Seeded random problems."""

import dataclasses

import harness
import numpy as np

from jaxconv.check.problems import CausalProblem, RmsNormProblem, TransposedProblem
from jaxconv.spec.geometry import PADDING_MODES

ACTIVATIONS = ("none", "none", "relu", "silu", "gelu", ["leaky_relu", 0.2])


def picker(seed):
    rng = np.random.default_rng(seed)
    return lambda *options: options[rng.integers(len(options))]


def random_case(seed, *, for_kernel=False):
    pick, axes = picker(seed), []
    for _ in range(pick(1, 2, 3)):
        kernel, dilation = pick(1, 2, 3, 4 - 2 * for_kernel), pick(1, 1, 2, 3)
        low, high = pick(0, 1, 2, 5, -1), pick(0, 1, 3, -2)
        size = max((kernel - 1) * dilation + 1 - low - high, 1) + pick(0, 1, 4, 9 - 7 * for_kernel)
        padding = pick([low, high], [low, high], "same", "causal")
        axes.append(
            (size, kernel, pick(1, 1, 2, 3), dilation, padding, pick("zeros", *PADDING_MODES))
        )
    keys = ("size", "kernel", "stride", "dilation", "padding", "padding_mode")
    groups = 1 if for_kernel else pick(1, 1, 2, 3)
    half = pick("float16", "bfloat16")
    return harness.case(
        **dict(zip(keys, map(list, zip(*axes, strict=True)), strict=True)),
        seed=seed,
        batch=pick(1, 2, 3 - 2 * for_kernel),
        groups=groups,
        in_channels=groups * pick(1, 3, 8, 20),
        out_channels=groups * pick(1, 2, 8, 32),
        layout=pick("channels_last", "channels_first"),
        dtype=pick("float32", half, half if for_kernel else "float64"),
        packed=pick(False, True),
        bias=pick(False, True, "float32"),
        residual=pick(False, False, True),
        activation=pick(*ACTIVATIONS),
        numerics={
            "operands": half if for_kernel else pick(None, None, half, "tf32"),
            "round_sum": pick(None, None, "float16"),
            "round_result": pick(None, half),
            "out_dtype": pick("float32", half),
        },
        patterns=[pick("dyadic", "dyadic", "normal", "heavy_tailed")],
        checks=["forward", "gradients"],
    )


def random_norm(pick):
    return {"clamp": pick(False, True), "eps": pick(1e-12, 1e-5, 0.7), "dtype": "float32"}


def _fields(seed, pick, accumulate, for_kernel):
    fields = dataclasses.asdict(random_case(seed, for_kernel=for_kernel))
    fields["numerics"]["accumulate"] = accumulate
    if accumulate != "fast":
        fields["patterns"] = [pick("normal", "special", "subnormal", "cancelling")]
        fields["activation"] = pick("none", "relu")
    elif pick(False, False, True):
        fields["norm"] = random_norm(pick)
    return fields


def random_transposed_case(seed, accumulate="fast", *, for_kernel=False):
    pick = picker([seed, 1])
    fields = _fields(seed, pick, accumulate, for_kernel) | {
        "padding_mode": "zeros",
        "packed": False,
    }
    fields["size"] = [pick(1, 2, 5) for _ in fields["size"]]
    fields["padding"], fields["output_padding"] = [], []
    for size, kernel, stride, dilation in zip(
        *map(fields.get, ("size", "kernel", "stride", "dilation")), strict=True
    ):
        whole = (size - 1) * stride + (kernel - 1) * dilation + 1
        low = min(pick(0, 1, 2, 4, -1), whole - 1)
        high = min(pick(0, 1, 3, -2), whole - 1 - low)
        fields["padding"].append(pick([low, high], [low, high], "same", "causal"))
        fields["output_padding"].append(pick(*range(max(stride, dilation))))
    return TransposedProblem(**fields)


def random_causal_case(seed, accumulate="fast", *, for_kernel=False):
    pick = picker([seed, 2])
    fields = _fields(seed, pick, accumulate, for_kernel)
    kernel, stride, dilation = (fields[key][0] for key in ("kernel", "stride", "dilation"))
    chunks = [stride * pick(1, 1, 2, 5) for _ in range(pick(2, 3))]
    fields["size"][0], fields["padding_mode"][0] = sum(chunks), pick("zeros", "replicate")
    fields["padding"], fields["checks"] = fields["padding"][1:], ["forward", "whole"]
    if accumulate == "fast" and fields["dtype"] == "float32" and not for_kernel:
        fields["checks"].append("gradients")
    length = max(dilation * (kernel - 1) - pick(0, stride - 1), 0)
    return CausalProblem(**fields, chunks=chunks, history_length=length)


def random_norm_case(seed):
    pick = picker([seed, 3])
    norm = random_norm(pick)
    return RmsNormProblem(
        name="test",
        seed=seed,
        batch=pick(1, 3),
        size=[pick(1, 2, 7) for _ in range(pick(0, 1, 2, 3))],
        channels=pick(1, 2, 24, 96, 385, 700),
        layout=pick("channels_last", "channels_first"),
        dtype=pick("float32", "float16", "bfloat16", "float64", "float8_e4m3fn"),
        gamma_dtype=pick("float32", "bfloat16"),
        out_dtype=pick(None, "float32", "bfloat16", "float8_e5m2"),
        eps=norm["eps"],
        clamp=norm["clamp"],
        activation=pick(*ACTIVATIONS),
        patterns=[pick("dyadic", "normal", "heavy_tailed")],
        checks=["forward", "gradients", "fused"],
    )


def random_sharded_case(seed):
    """A case, a mesh's shape, and the mesh axes of its positions and its output channels."""
    pick = picker([seed, 4])
    accumulate = pick("fast", "fast", "exact", "sequential")
    if pick(False, False, True):
        problem = random_transposed_case(seed, accumulate)
    else:
        problem = harness.case(**_fields(seed, pick, accumulate, for_kernel=False))
    shape = pick((8,), (3,), (2, 4), (3, 2), (2, 3), (2, 2, 2))
    places = [()] * (len(problem.size) + 2)
    for name in pick("abc", "cba"):
        if "abc".index(name) < len(shape):
            places[pick(*range(len(places)), 1)] += (name,)
    *positions, channels = (names or None for names in places)
    sizes = [
        size + pick(0, 3, 16) * bool(name)
        for size, name in zip(problem.size, positions[1:], strict=True)
    ]
    return dataclasses.replace(problem, size=sizes), shape, positions, channels


def random_cpu_case(seed):
    """A layer of any kind that `"cpu"` runs, large enough for several blocks along each axis."""
    pick = picker([seed, 5])
    make = pick(random_case, random_case, random_causal_case, random_transposed_case)
    problem = make(seed)
    groups, inputs, outputs = pick(
        (1, pick(3, 17, 40, 70), pick(1, 3, 5, 17, 64, 100)),
        (1, pick(16, 33), pick(16, 50)),
        (pick(2, 5), pick(1, 4, 17), pick(2, 4, 19)),
        (pick(3, 16, 70), 1, 1),
        (pick(8, 21), pick(1, 2, 3, 4), pick(1, 2, 4)),
    )
    growth = {1: 700, 2: 23, 3: 7}[len(problem.size)] // (4 if problem.OP != "conv" else 1)
    first, *rest = (size + pick(0, growth // 2, growth) for size in problem.size)
    changes = {
        "size": [problem.size[0] if make is random_causal_case else first, *rest],
        "dtype": "float32" if problem.dtype == "float64" else problem.dtype,
        "groups": groups,
        "in_channels": groups * inputs,
        "out_channels": groups * outputs,
    }
    if pick(False, False, True):  # With nothing to do after the sums, they are made in the output.
        changes |= {"bias": False, "residual": False, "activation": "none", "norm": False}
        changes |= {"dtype": "float32", "numerics": {}, "layout": "channels_last"}
    if make is random_case and pick(False, True) and min(inputs, outputs) >= 16:
        rank = len(problem.size)
        changes |= {"kernel": 3, "stride": 1, "dilation": 1, "padding": [[2, 1]] * rank}
        changes["numerics"] = changes.get("numerics", problem.numerics) | {"accumulate": "winograd"}
    return dataclasses.replace(problem, **changes)
