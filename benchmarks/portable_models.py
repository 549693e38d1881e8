"""Checks that three whole models give their stored digests, with exact sums, on this machine.

  python -m benchmarks.portable_models [MODEL ...] [--eager] [--sharded] [--by_item] [--ptx]

It prints each digest, and exits with 1 if one differs. `--sharded` needs four devices, which a CPU
has with JAX_NUM_CPU_DEVICES=4. Weights and inputs are seeded.
`--ptx` runs nothing: it compiles the models for an H100, and checks their instructions.
"""

import argparse
import itertools
import math
import re
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from examples import resnet18, wan_decoder
from jaxconv.check import data
from jaxconv.sweep import digests
from jaxconv.testing import hopper

DIGESTS = {"wan": "a6370d761c42de13", "resnet18": "903c848d3a622a3c", "adam": "952e4e1ef18def6a"}
EXACT = jaxconv.Numerics(accumulate="exact")
BATCH, ADAM_STEPS = 4, 20
# Without ".rn", the assembler may fuse a product and a sum.
IEEE = re.compile(
    r"((add|sub|mul|div|rcp|sqrt|cvt)\.rn|cvt(\.r.i)?|abs|neg|mov|selp|setp\.\w+|(ld|st)\.[\w.:]+)(\.[bfsu]+\d+)+"
)


def seeded(shapes, fan_in=lambda shape: math.prod(shape[:-1])):
    """Returns an array for each name. Vectors are near 1 unless they are biases or means."""
    source, arrays = data.stream(0), {}
    for name, shape in shapes.items():
        terms = fan_in(shape) if shape[1:] else 64
        arrays[name] = data.make("normal", shape, "float32", source, terms=terms)
        if not shape[1:] and not name.endswith(("bias", "mean")):
            arrays[name] += 1
    return arrays


def normal(*shape):
    return data.make("normal", shape, "float32", data.stream(1, *shape))


def wan_weights(width=2):
    """Returns every layer of Wan 2.1's decoder, with `width` in place of its 96 channels."""
    shapes = {"norm_out.gamma": (width,)}

    def conv(name, kernel, inputs, outputs):
        shapes.update({f"{name}.weight": (*kernel, inputs, outputs), f"{name}.bias": (outputs,)})

    def block(name, inputs, outputs):
        for number, channels in ((1, inputs), (2, outputs)):
            shapes[f"{name}.norm{number}.gamma"] = (channels,)
            conv(f"{name}.conv{number}", (3, 3, 3), channels, outputs)
        if inputs != outputs:
            conv(f"{name}.conv_shortcut", (1, 1, 1), inputs, outputs)

    widths = [width * factor for factor in (4, 4, 2, 1)]
    channels = widths[0]
    conv("post_quant_conv", (1, 1, 1), 16, 16)
    conv("conv_in", (3, 3, 3), 16, channels)
    for index in (0, 1):
        block(f"mid_block.resnets.{index}", channels, channels)
    shapes["mid_block.attentions.0.norm.gamma"] = (channels,)
    conv("mid_block.attentions.0.to_qkv", (1, 1, 1), channels, 3 * channels)
    conv("mid_block.attentions.0.proj", (1, 1, 1), channels, channels)
    for stage, outputs in enumerate(widths):
        for index in range(3):
            block(f"up_blocks.{stage}.resnets.{index}", channels, outputs)
            channels = outputs
        if stage < 2:
            conv(f"up_blocks.{stage}.upsamplers.0.time_conv", (3, 1, 1), channels, 2 * channels)
        if stage < 3:
            conv(f"up_blocks.{stage}.upsamplers.0.resample.1", (1, 3, 3), channels, channels // 2)
            channels //= 2
    conv("conv_out", (3, 3, 3), width, 3)
    return seeded(shapes)


def resnet18_weights():
    shapes = {"fc.weight": (1000, 512), "fc.bias": (1000,)}

    def layer(conv, norm, outputs, inputs, size):
        shapes[f"{conv}.weight"] = (outputs, inputs, size, size)
        for name in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{name}"] = (outputs,)

    layer("conv1", "bn1", 64, 3, 7)
    for stage, index in itertools.product((1, 2, 3, 4), (0, 1)):
        block, outputs = f"layer{stage}.{index}", 32 << stage
        inputs = outputs // 2 if stage > 1 and index == 0 else outputs
        layer(f"{block}.conv1", f"{block}.bn1", outputs, inputs, 3)
        layer(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if inputs != outputs:
            layer(f"{block}.downsample.0", f"{block}.downsample.1", outputs, inputs, 1)
    return seeded(shapes, lambda shape: math.prod(shape[1:]))


def loss(weights, x, labels):
    """A convolution, group norm, attention and a classifier, mostly in `lax` and `jnp`."""
    x = lax.conv_general_dilated(
        x, weights["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    x = jaxconv.group_norm(x, weights["gamma"], weights["bias"], groups=2, activation="silu")
    q, k, v = (x @ weights[name] for name in "qkv")
    x += jax.nn.softmax(q @ k.mT / math.sqrt(x.shape[-1])) @ v
    logits = jax.nn.gelu(x).mean(1) @ weights["head"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def adam_step(state, x, labels):
    count, weights, means, squares = state
    value, gradients = jax.value_and_grad(loss)(weights, x, labels)
    count += 1
    means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)

    def updated(weight, mean, square):
        root = jnp.sqrt(square / (1 - 0.999**count))
        return weight - 0.01 * mean / (1 - 0.9**count) / (root + 1e-8)

    return (count, jax.tree.map(updated, weights, means, squares), means, squares), value


def adam_state():
    shapes = {"conv": (3, 3, 8), "gamma": (8,), "bias": (8,)}
    weights = seeded(shapes | dict.fromkeys((*"qkv", "head"), (8, 8)))
    return np.float32(0), weights, *[jax.tree.map(np.zeros_like, weights)] * 2


# For each model: its function, and what makes its first argument and its batched ones.
MODELS = {
    "wan": (wan_decoder.decode, lambda: (wan_weights(), normal(BATCH, 16, 2, 2, 2))),
    "resnet18": (resnet18.resnet18, lambda: (resnet18_weights(), normal(BATCH, 3, 64, 64))),
    "adam": (adam_step, lambda: (adam_state(), normal(BATCH, 6, 3), np.int32([5, 0, 2, 7]))),
}


def results(name, eager=False, sharded=False, by_item=False):
    """Returns a model's output. For "adam" it is the loss at each step, and the last weights."""
    function, make_arguments = MODELS[name]
    first, *batched = make_arguments()
    run = jaxconv.with_numerics(function, EXACT)
    run = run if eager else jax.jit(run)
    if sharded:
        mesh = jax.sharding.Mesh(jax.devices()[:BATCH], ("batch",))
        first = jax.device_put(first, jax.NamedSharding(mesh, jax.P()))
        batched = jax.device_put(batched, jax.NamedSharding(mesh, jax.P("batch")))
    if name != "adam":
        parts = np.split(batched[0], BATCH) if by_item else batched
        return [np.concatenate([run(first, each) for each in parts])]
    losses = []
    for _ in range(ADAM_STEPS):
        first, value = run(first, *batched)
        losses.append(value)
    return [np.array(losses), *map(np.asarray, jax.tree.leaves(first[1]))]


def unportable_instructions(function, *arguments):
    """Returns what an H100 would run on floats, other than moves and IEEE operations."""
    return sorted(
        filter(
            lambda each: not IEEE.fullmatch(each), hopper.float_instructions(function, *arguments)
        )
    )


def verdict(name, ptx, **options):
    """Returns whether a model passes, and what was found."""
    if ptx:
        function, make_arguments = MODELS[name]
        found = unportable_instructions(jaxconv.with_numerics(function, EXACT), *make_arguments())
        return not found, f"unportable instructions {found}"
    digest = digests.of(*results(name, **options))
    return digest == DIGESTS[name], f"digest {digest}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    for flag in ("eager", "sharded", "by_item", "ptx"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = vars(parser.parse_args(argv))
    names = options.pop("models") or list(MODELS)
    if unknown := {*names} - {*MODELS}:
        parser.error(f"there is no model {min(unknown)!r}; pass any of {', '.join(MODELS)}.")
    if options["sharded"] and jax.device_count() < BATCH:
        parser.error(f"--sharded needs {BATCH} devices; on a CPU, set JAX_NUM_CPU_DEVICES={BATCH}.")
    failures = 0
    for name in names:
        start = time.perf_counter()
        passes, found = verdict(name, **options)
        seconds = time.perf_counter() - start
        print(f"{'PASS' if passes else 'FAIL'} {name}: {found}, in {seconds:.0f} s", flush=True)
        failures += not passes
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
