"""Seeded random problems with scales. `python tests/quantized_cases.py FIRST STOP` checks many."""

import random
import sys

from jaxconv.check.problems import CausalProblem, ContractionProblem, ConvProblem, TransposedProblem
from jaxconv.spec.quantization.recipes import RECIPES

INTEGERS = ("int8", "uint8", "int8", "uint8", "int4", "uint4")
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float6_e2m3fn", "float4_e2m1fn")


def integer_table(rng, per_channel=0.5):
    table = {"format": rng.choice(INTEGERS), "zero_point": rng.random() < 0.6}
    return table | {"per_channel": rng.random() < per_channel}


def any_quantization(rng):
    blocks = {"block_size": rng.choice((2, 5, 16)), "format": rng.choice(INTEGERS + FLOATS)}
    blocks["scale_format"] = rng.choice(("float32", "float32", "float16", "float8_e8m0fnu"))
    floats = {"format": rng.choice(FLOATS), "per_channel": rng.random() < 0.5}
    return rng.choice((rng.choice(list(RECIPES)), blocks, floats, integer_table(rng), None))


def layer_sizes(rng, kind):
    rank, groups = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 1, 2, 9, 20))
    widths = (1, 1, 2, 3) if groups > 2 else (1, 3, 6, 16, 35, 70)
    fields = {
        "batch": rng.choice((1, 2)),
        "size": [rng.randint(5, 24 // rank) for _ in range(rank)],
        "kernel": [rng.randint(1, 3) for _ in range(rank)],
        "stride": rng.choice((1, 1, 2)),
        "dilation": rng.choice((1, 1, 2)),
        "groups": groups,
        "in_channels": groups * rng.choice(widths),
        "out_channels": groups * rng.choice(widths),
        "layout": rng.choice(("channels_last", "channels_first")),
    }
    if kind is ConvProblem:
        fields["padding"] = [[rng.randint(0, 2), rng.randint(0, 2)] for _ in range(rank)]
        fields["padding_mode"] = rng.choice(("zeros", "zeros", "zeros", "reflect"))
    return fields | ({"history": rng.random() < 0.5} if kind is CausalProblem else {})


def integer_layer(seed):
    """Returns a layer whose sums are int32, so that jaxconv's result has one right value."""
    rng = random.Random(seed)
    kind = rng.choice((ConvProblem, ConvProblem, ConvProblem, TransposedProblem, CausalProblem))
    fields = layer_sizes(rng, kind) | {"activation": rng.choice(("none", "relu"))}
    x, w = integer_table(rng, 0.1), integer_table(rng) | {"zero_point": rng.random() < 0.25}
    if rng.random() < 0.15:  # Plain integers.
        fields |= {"dtype": x["format"], "weight_dtype": w["format"], "bias": "int32"}
    elif rng.random() < 0.1:
        fields |= {
            "quantization": x | {"scale": False},
            "weight_quantization": w | {"scale": False},
        }
    else:
        fields |= {"quantization": x, "weight_quantization": w, "residual": rng.random() < 0.25}
        fields["bias"] = rng.choice((False, True, "int32"))
        fields["out_quantization"] = rng.choice((None, integer_table(rng, 0.1)))
    return kind(name=f"seed {seed}", patterns=["normal"], seed=seed, **fields)


def any_problem(seed):
    rng = random.Random(seed)
    kind = rng.choice((ConvProblem, ConvProblem, TransposedProblem, ContractionProblem))
    numerics = {"accumulate": rng.choice(("fast", "fast", "exact", "exact", "sequential", "h100"))}
    x, w = any_quantization(rng), any_quantization(rng)
    fields = {"dtype": rng.choice(("float32", "float32", "bfloat16")), "bias": rng.random() < 0.5}
    if is_simulated := rng.random() < 0.35:
        numerics["operands"] = [x or "mxfp4", w or "none"]
        numerics |= {"cotangents": cotangents} if (cotangents := any_quantization(rng)) else {}
        fields["checks"] = ["forward", "gradients"]
    else:
        fields |= {"quantization": x, "weight_quantization": w or "fp8"}
        fields["out_quantization"] = rng.choice((None, None, "uint8", "fp8", "mxfp4"))
        numerics["rounding"] = rng.choice(("nearest", "nearest", "toward_zero", "stochastic"))
    if kind is ContractionProblem:
        m, k, n = (rng.randint(2, 40) for _ in range(3))
        subscripts, a, b = rng.choice(
            (
                ("mk,kn->mn", [m, k], [k, n]),
                ("bkm,bnk->bnm", [2, k, m], [2, n, k]),
                ("mjk,kjn->mn", [m, 3, k], [k, 3, n]),
                ("(h+r)c,rcn->hn", [m + 3, k], [3, k, n]),
            )
        )
        fields |= {"subscripts": subscripts, "a_shape": a, "b_shape": b}
        fields |= rng.choice(({}, {"alpha": 0.75, "beta": 2}))
        fields["bias"] &= not is_simulated
    else:
        fields |= layer_sizes(rng, kind) | {"residual": rng.random() < 0.3}
        fields |= {"batch": 2, "size": [min(size, 6) for size in fields["size"]]}
        fields["in_channels"] = min(fields["in_channels"], 35 * fields["groups"])
        fields["out_channels"] = min(fields["out_channels"], 6 * fields["groups"])
        if not is_simulated or numerics["accumulate"] != "fast":
            fields["activation"] = rng.choice(("none", "relu", "silu"))
            fields["norm"] = rng.random() < 0.15
    return kind(name=f"seed {seed}", patterns=["normal"], seed=seed, numerics=numerics, **fields)


def main(first, stop):
    import harness
    import jax
    import native

    from jaxconv.cpu.codegen import host

    for seed in range(first, stop):
        print(seed, flush=True)
        with host.forced_host(native.other_hosts(cores=1 + seed % 4)[seed % 3]):
            harness.TestCase().check(integer_layer(seed), "cpu")
        problem = any_problem(seed)
        harness.TestCase().check(problem, problem.implementations[0] if seed % 2 else "xla")
        jax.clear_caches()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
