"""Mamba's causal depthwise convolution beside plain `jnp`: a decode step, and packed training.

python -m benchmarks.mamba
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from jaxconv.sweep.benchmark import interleaved_medians, seconds_per_call

TAPS, STEPS, ROUNDS = 4, 256, 15
SIZES = ((1, 1536), (1, 5120), (8, 5120), (64, 5120))  # Batch and channels.


def in_jaxconv(history, x, w, bias):
    y, history = jaxconv.causal_conv(
        x, w, bias, history=history, groups=len(bias), activation="silu"
    )
    return history, y


def by_sum(history, x, w, bias):
    window = jnp.concatenate([history, x], 1)
    total = (window.astype("float32") * w[:, 0]).sum(1, keepdims=True)
    return window[:, 1:], jax.nn.silu(total + bias).astype(x.dtype)


def by_tap(history, x, w, bias):
    frames = [*jnp.split(history, TAPS - 1, 1), x]
    total = sum(frame.astype("float32") * tap for frame, tap in zip(frames, w, strict=True))
    return jnp.concatenate(frames[1:], 1), jax.nn.silu(total + bias).astype(x.dtype)


STEP_FORMS = {"jaxconv": in_jaxconv, "jnp, with a sum": by_sum, "jnp, tap by tap": by_tap}


def queued(step, wait=lambda y: y):
    """Returns a function that calls the step for each token, and donates the history."""
    step = jax.jit(step, donate_argnums=0)

    def decode(history, *arrays):
        history = jnp.copy(history)
        for _ in range(STEPS):
            history, y = step(history, *arrays)
            wait(y)
        return y

    return decode


def awaited(step):
    """Also waits for each result, as a decoder must before it can choose the next token."""
    return queued(step, lambda y: y.block_until_ready())


def scanned(step):
    @jax.jit
    def decode(history, x, w, bias):
        return lax.fori_loop(0, STEPS, lambda _, carry: step(*carry, w, bias), (history, x))

    return decode


def report(title, functions, arrays, count):
    for each in functions.values():
        jax.block_until_ready(each(*arrays))
    timers = {
        name: functools.partial(seconds_per_call, f, *arrays) for name, f in functions.items()
    }
    ours, *peers = (1e6 * each / count for each in interleaved_medians(timers, ROUNDS).values())
    others = ", ".join(f"{each:.1f}" for each in peers)
    print(f"{title:46}{ours:9.1f} us; jnp {others}: {min(peers) / ours:.2f}x", flush=True)


def normal(shapes, dtype):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape) / 2, dtype) for shape in shapes]


def packed():
    x, w, bias = normal([(2, 2048, 1536), (TAPS, 1, 1536), (1536,)], "float32")
    ids = jnp.broadcast_to(jnp.arange(2048) // 300, (2, 2048))

    def ours(x, w, bias, ids):
        return jaxconv.causal_conv(x, w, bias, segment_ids=ids, groups=1536, activation="silu")[0]

    def plain(x, w, bias, ids):
        frames = jnp.pad(x, [(0, 0), (TAPS - 1, 0), (0, 0)])
        earlier = jnp.pad(ids, [(0, 0), (TAPS - 1, 0)], constant_values=-1)
        windows = (slice(tap, tap + x.shape[1]) for tap in range(TAPS))
        taps = (jnp.where((earlier[:, at] == ids)[..., None], frames[:, at], 0) for at in windows)
        return jax.nn.silu(sum(map(jnp.multiply, taps, w)) + bias)

    def gradients(f):
        return jax.grad(lambda *arrays: (f(*arrays) ** 2).sum(), (0, 1, 2))

    for name, wrap in (("forward", lambda f: f), ("with gradients", gradients)):
        functions = {f.__name__: jax.jit(wrap(f)) for f in (ours, plain)}
        report(f"Packed {x.shape}, {name}", functions, (x, w, bias, ids), 1)


def main():
    for dtype in ("float32", "bfloat16"):
        for batch, channels in SIZES:
            shapes = [(batch, TAPS - 1, channels), (batch, 1, channels), (TAPS, 1, channels)]
            arrays = normal([*shapes, (channels,)], dtype)
            for form in (scanned, awaited, queued):
                functions = {name: form(step) for name, step in STEP_FORMS.items()}
                report(f"{dtype}, {batch} x {channels}, {form.__name__}", functions, arrays, STEPS)
    packed()


if __name__ == "__main__":
    main()
