"""Streams seeded random networks, and compares each with its whole call, bit for bit.

  python -m benchmarks.random_streams [--count 200] [--first 0] [--modes exact cpu]

"exact" is `with_numerics` with exact sums, and "cpu" is it with the float32 CPU kernels. Chunks
have random lengths, and the signal may end in the middle of one.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from examples import console

MODES = {
    "exact": functools.partial(
        jaxconv.with_numerics, numerics=jaxconv.Numerics(accumulate="exact")
    ),
    "cpu": functools.partial(jaxconv.with_numerics, implementation="cpu"),
}
CHANNELS = 4


@dataclasses.dataclass
class Layer:
    """A function of (N, T, CHANNELS), with its outputs for each input."""

    name: str
    function: Callable
    ratio: Fraction = Fraction(1)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def weights(rng, *shape):
    return (rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))).astype("float32")


def epilogue(rng):
    norm = jaxconv.Norm(weights(rng, CHANNELS)) if rng.random() < 0.2 else None
    activation = pick(rng, None, None, "relu", "silu", ("leaky_relu", 0.1))
    return {"bias": weights(rng, CHANNELS), "activation": activation, "norm": norm}


def in_a_layout(rng, function, w, order):
    """Returns the function of x alone, which may run channels-first."""
    if rng.random() < 0.7:
        return lambda x: function(x, w)
    return lambda x: function(x.mT, w.transpose(order), layout="channels_first").mT


def amounts(rng):
    return int(rng.integers(-1, 6)), int(rng.integers(-1, 6))


def conv(rng):
    taps, stride, groups = pick(rng, 1, 2, 3, 4, 5), pick(rng, 1, 1, 2, 3), pick(rng, 1, 1, 2, 4)
    options = {
        "stride": stride,
        "dilation": pick(rng, 1, 1, 2, 3),
        "groups": groups,
        "padding": pick(rng, "causal", "same", "valid", amounts(rng)),
        "padding_mode": pick(rng, "zeros", "zeros", "replicate", "reflect"),
    }
    call = functools.partial(jaxconv.conv, **options, **epilogue(rng))
    w = weights(rng, taps, CHANNELS // groups, CHANNELS)
    return Layer(
        f"conv {taps} {options}", in_a_layout(rng, call, w, (2, 1, 0)), Fraction(1, stride)
    )


def conv_transpose(rng):
    taps, stride = pick(rng, 1, 2, 3, 4, 6), pick(rng, 1, 2, 2, 3)
    padding = pick(rng, "causal", "same", "valid", amounts(rng))
    options = {"stride": stride, "dilation": pick(rng, 1, 1, 2), "padding": padding}
    call = functools.partial(jaxconv.conv_transpose, **options, **epilogue(rng))
    function = in_a_layout(rng, call, weights(rng, taps, CHANNELS, CHANNELS), (1, 2, 0))
    return Layer(f"conv_transpose {taps} {options}", function, Fraction(stride))


def causal(rng):
    w, stride = weights(rng, pick(rng, 2, 3, 5), CHANNELS, CHANNELS), pick(rng, 1, 2)
    op, ratio = pick(rng, ("causal_conv", Fraction(1, stride)), ("causal_conv_transpose", stride))
    history = jaxconv.initial_history(jnp.ones((2, 6, CHANNELS)), w, stride=stride, op=op)
    history = pick(rng, None, weights(rng, *history.shape) if history.size else None)
    call = functools.partial(getattr(jaxconv, op), w=w, stride=stride, history=history)
    return Layer(f"{op} {len(w)} {stride} {history is not None}", lambda x: call(x)[0], ratio)


def lax_conv(rng):
    taps, stride, spacing = pick(rng, 1, 2, 3, 5), pick(rng, 1, 1, 2), pick(rng, 1, 1, 2, 3)
    options = [stride], [amounts(rng)], [spacing], [pick(rng, 1, 2)], ("NWC", "WIO", "NWC")
    w, bias = weights(rng, taps, CHANNELS, CHANNELS), weights(rng, CHANNELS)
    name, ratio = f"lax conv {taps} {options}", Fraction(spacing, stride)
    return Layer(name, lambda x: lax.conv_general_dilated(x, w, *options) + bias, ratio)


def residual(rng):
    """Two branches whose delays differ."""
    w, other = (weights(rng, pick(rng, 2, 3, 7), CHANNELS, CHANNELS) for _ in range(2))
    options = {"padding": pick(rng, "same", "same", "causal"), "dilation": pick(rng, 1, 2, 3)}
    options["padding_mode"] = pick(rng, "zeros", "zeros", "replicate", "reflect")
    branch = functools.partial(jaxconv.conv, w=w, **options)
    forms = {
        "fused": lambda x: branch(jax.nn.relu(x), residual=x),
        "added": lambda x: x + branch(x),
        "two": lambda x: jnp.maximum(branch(x), jaxconv.conv(x, other, padding="same")),
        "joined": lambda x: jnp.concatenate([branch(x)[..., :1], x[..., 1:]], -1),
    }
    form = pick(rng, *forms)
    return Layer(f"residual {form} {len(w)} {options}", forms[form])


def move(rng):
    low, high = (max(each, 0) for each in amounts(rng))
    times, mode = pick(rng, 2, 3), pick(rng, "constant", "edge", "reflect", "symmetric")
    fixed = weights(rng, 2, low, CHANNELS)

    def upsample_but_first(x):
        return jnp.concatenate([x[:, :1], jnp.repeat(x[:, 1:], times, 1)], 1)

    def unshuffle(x):
        whole = x[:, : x.shape[1] // times * times]
        return whole.reshape(2, -1, times, CHANNELS).max(2)

    def max_pool(x):
        padding = [(0, 0), (low % 3, high % 3), (0, 0)]
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, times, 1), padding)

    forms = {
        "pad": (lambda x: jnp.pad(x, [(0, 0), (low, high), (0, 0)], mode), 1),
        "spread": (lambda x: lax.pad(x, 0.5, [(0, 0, 0), (low - 1, high - 1, 1), (0, 0, 0)]), 2),
        "crop": (lambda x: x[:, low : -high or None], 1),
        "every": (lambda x: x[:, low::times], Fraction(1, times)),
        "prefix": (lambda x: jnp.concatenate([fixed, x, x[:, -1:]], 1), 1),
        "repeat": (lambda x: jnp.repeat(x, times, 1), times),
        "resize": (
            lambda x: jax.image.resize(x, (2, times * x.shape[1], CHANNELS), "nearest"),
            times,
        ),
        "shuffle": (lambda x: jnp.concatenate([x, -x], -1).reshape(2, -1, CHANNELS), 2),
        "unshuffle": (unshuffle, Fraction(1, times)),
        "upsample but first": (upsample_but_first, times),
        "less first": (lambda x: x - x[:, :1], 1),
        "max pool": (max_pool, Fraction(1, times)),
    }
    form = pick(rng, *forms)
    return Layer(f"{form} {low} {high} {times} {mode}", *forms[form])


def pointwise(rng):
    gamma, w = weights(rng, CHANNELS), weights(rng, CHANNELS, CHANNELS)

    def frames_as_batch(x):
        frames = x.reshape(-1, CHANNELS, 1)
        return jaxconv.conv(frames, w[:3, :1, None], padding="same").reshape(x.shape)

    forms = {
        "rms_norm": lambda x: jaxconv.rms_norm(x, gamma),
        "layer norm": lambda x: jaxconv.group_norm(x, gamma, gamma, groups=1, axes=()),
        "tanh": jnp.tanh,
        "leaky_relu": jax.nn.leaky_relu,
        "frames as batch": frames_as_batch,
        "reversed channels": lambda x: x[..., ::-1] + gamma,
    }
    form = pick(rng, *forms)
    return Layer(form, forms[form])


def layers_of(rng):
    kinds = (conv, conv, conv_transpose, causal, lax_conv, residual, move, move, pointwise)
    return [pick(rng, *kinds)(rng) for _ in range(rng.integers(2, 6))]


def streamed(stream, x, lengths):
    """Returns the outputs for chunks of these lengths and then the rest, less the delay."""
    state, parts, start = stream.init(), [], 0
    for length in lengths:
        state, y = stream.step(state, x[:, start : start + length])
        parts, start = [*parts, y], start + length
    parts.append(stream.flush(state, x[:, start:]))
    return np.concatenate(parts, stream.output_axis)


def failure(seed, wrap):
    """Returns a description of the network if its stream differs from its whole call."""
    rng = np.random.default_rng(seed)
    layers = layers_of(rng)
    f = wrap(lambda x: functools.reduce(lambda y, layer: layer.function(y), layers, x))
    rates = np.cumprod([Fraction(layer.ratio) for layer in layers])
    multiple = math.lcm(*(each.denominator for each in rates))
    remainder = int(pick(rng, 0, rng.integers(multiple)))
    example = jax.ShapeDtypeStruct((2, multiple * pick(rng, 1, 2, 3), CHANNELS), "float32")
    stream = jaxconv.stream(f, example, remainder=remainder)
    # Windows need a step or more, where the stream also allows none.
    least = stream.min_length + stream.receptive_field + multiple
    sizes, lengths = (multiple * pick(rng, 1, 1, 2), multiple * pick(rng, 1, 3, 8)), []
    while sum(lengths) < least:
        lengths.append(pick(rng, *sizes))
    x = rng.standard_normal((2, sum(lengths) + remainder + pick(rng, 0, multiple), CHANNELS), "f")
    y, whole = streamed(stream, x, lengths), np.asarray(jax.jit(f)(x))
    is_silent = not y[:, : stream.delay].any()
    if is_silent and y[:, stream.delay :].tobytes() == whole.tobytes() and whole.any():
        return None
    return "\n  ".join([f"Seed {seed}, {stream}, chunks {lengths}:", *(a.name for a in layers)])


def main(argv=None):
    parser = console.Parser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options, failures = parser.parse(argv), 0
    for mode in options.modes:
        equal = 0
        for seed in console.progress(range(options.first, options.first + options.count)):
            if found := failure(seed, MODES[mode]):
                print(found, flush=True)
            equal += not found
            jax.clear_caches()
        print(f"{mode}: {equal} of {options.count} networks are bitwise equal")
        failures += options.count - equal
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
