"""Every public function, under random compositions of JAX's transformations, against the oracle.

The reference goes through the same transformations. It is a matrix that the oracle has filled in,
so each function here is linear in each of its arrays.
"""

import functools
import random

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv import Numerics
from jaxconv.testing import oracle

X, W = (1, 4, 2), (2, 2, 2)
SIGNS = np.float32([[1, 5], [7, 3], [2, 6]])  # Each row is normalised to 1 and -1.
NUMBERS = ("NHC", "HIO", "NHC")


def streamed(x, w, n):
    stream = jaxconv.stream(lambda x: jaxconv.conv(x, w, padding="same", numerics=n), x)
    state, y = stream.step(stream.init(), x)
    return jnp.hstack([y, stream.flush(state)])[:, stream.delay :]


# For each function of (x, w): how jaxconv computes it with some numerics, and how the oracle does.
FUNCTIONS = {
    "conv": (
        lambda x, w, n: jaxconv.conv(x, w, padding=1, padding_mode="reflect", numerics=n),
        lambda x, w: oracle.conv(x, w, padding=1, padding_mode="reflect"),
    ),
    "conv_transpose": (
        lambda x, w, n: jaxconv.conv_transpose(x, w, stride=2, padding=1, numerics=n),
        lambda x, w: oracle.conv(x, w, stride=2, padding=1, op="conv_transpose"),
    ),
    "causal_conv": (
        lambda x, w, n: jaxconv.causal_conv(
            x, w, history=jaxconv.causal_conv(x, jnp.ones(W))[1], numerics=n
        )[0],
        lambda x, w: oracle.conv(x, w, history=x[:, -1:], op="causal_conv"),
    ),
    "causal_conv_transpose": (
        lambda x, w, n: jaxconv.causal_conv_transpose(x, w, history=x[:, :1], numerics=n)[0],
        lambda x, w: oracle.conv(x, w, history=x[:, :1], op="causal_conv_transpose"),
    ),
    "stream": (streamed, lambda x, w: oracle.conv(x, w, padding="same")),
    "initial_history": (
        lambda x, w, n: jaxconv.initial_history(x, w, padding_mode="replicate") * w[0, 0],
        lambda x, w: x[:, :1] * w[0, 0],
    ),
    "contract": (
        lambda x, w, n: jaxconv.contract("nic,tco->nito", x, w, alpha=2, every=3, numerics=n),
        lambda x, w: oracle.contract("nic,tco->nito", x, w, alpha=2, every=3),
    ),
    "im2col": (
        lambda x, w, n: jaxconv.im2col(x, 2, padding=1) * w[0].ravel(),
        lambda x, w: oracle.im2col(x, (2,), padding=1) * w[0].ravel(),
    ),
    "pack_weights": (
        lambda x, w, n: jaxconv.conv(x, jaxconv.pack_weights(w, dtype="float32"), numerics=n),
        oracle.conv,
    ),
    "round_to": (
        lambda x, w, n: jaxconv.round_to(x, "tf32") * w[0, 0],
        lambda x, w: oracle.round_to(x, "tf32") * w[0, 0],
    ),
    "quantize": (  # Its gradients of x and of w are straight-through, and these values are exact.
        lambda x, w, n: jaxconv.conv(jaxconv.quantize(x, "int8", scale=1), w, numerics=n),
        oracle.conv,
    ),
    "rms_norm": (
        lambda x, w, n: jaxconv.rms_norm(jnp.full((3, 2), 2.0), x[0, 0] * w[0, 0], eps=0),
        lambda x, w: oracle.rms_norm(np.full((3, 2), 2, "float32"), x[0, 0] * w[0, 0], eps=0),
    ),
    "group_norm": (
        lambda x, w, n: jaxconv.group_norm(SIGNS, x[0, 0], None, groups=1, eps=0) * w[0, 0],
        lambda x, w: oracle.group_norm(SIGNS, x[0, 0], None, groups=1, eps=0) * w[0, 0],
    ),
    "lax.conv_general_dilated": (
        lambda x, w, n: jaxconv.lax.conv_general_dilated(
            x, w, (2,), "SAME", dimension_numbers=NUMBERS, numerics=n
        ),
        lambda x, w: oracle.conv(x, w, stride=2, padding="same"),
    ),
    "lax.dot_general": (
        lambda x, w, n: jaxconv.lax.dot_general(x, w, (((2,), (1,)), ((), ())), numerics=n),
        lambda x, w: oracle.contract("nic,tco->nito", x, w),
    ),
    "with_numerics": (
        lambda x, w, n: jaxconv.with_numerics(jax.jit(jnp.matmul), n)(x, w),
        lambda x, w: oracle.contract("nic,tco->tio", x, w),
    ),
}


@functools.cache
def reference(name):
    """Returns the bilinear function whose value at each pair of unit arrays is the oracle's."""
    xs, ws = (np.eye(np.prod(shape), dtype="float32").reshape(-1, *shape) for shape in (X, W))
    table = np.float32([[FUNCTIONS[name][1](x, w) for w in ws] for x in xs])
    return lambda x, w: jnp.einsum("i,j,ij...->...", x.ravel(), w.ravel(), table)


def small(rng, shape):
    return np.float32(rng.choices([-1, 0, 1], k=int(np.prod(shape)))).reshape(shape)


# Each takes a bilinear function of two arrays with their shapes, and returns another.
def under_vmap(f, shapes, rng):
    axes = rng.choice([(0, None), (None, 0), (0, 0), (-1, 0)])
    grown = [
        s if a is None else (2, *s) if a == 0 else (*s, 2)
        for s, a in zip(shapes, axes, strict=True)
    ]
    return jax.vmap(f, axes), grown


def under_jvp(f, shapes, rng):
    at = small(rng, shapes[0])
    return lambda t, b: jax.jvp(lambda a: f(a, b), (at,), (t,))[1], shapes


def under_vjp(f, shapes, rng):
    at, out = small(rng, shapes[0]), result_shape(f, shapes)
    return lambda g, b: jax.vjp(lambda a: f(a, b), at)[1](g)[0], [out, shapes[1]]


def under_linear_transpose(f, shapes, rng):
    at, out = small(rng, shapes[0]), result_shape(f, shapes)
    return lambda g, b: jax.linear_transpose(lambda a: f(a, b), at)(g)[0], [out, shapes[1]]


def under_scan(f, shapes, rng):
    def scanned(many, b):
        return lax.scan(lambda _, a: (None, f(a, b)), None, many)[1]

    return scanned, [(2, *shapes[0]), shapes[1]]


def under_checkpoint(f, shapes, rng):
    policy = rng.choice([None, jax.checkpoint_policies.dots_saveable])
    return jax.checkpoint(f, policy=policy), shapes


STEPS = [under_vmap, under_jvp, under_vjp, under_linear_transpose, under_scan, under_checkpoint]


def result_shape(f, shapes):
    return jax.eval_shape(f, *(np.zeros(shape, "float32") for shape in shapes)).shape


def composed(f, seed):
    """Returns the function's result under the seed's transformations, and their names."""
    rng, shapes, names = random.Random(seed), [X, W], []
    for step in rng.choices(STEPS, [3, 1, 2, 2, 1, 1], k=3):
        if rng.random() < 0.5:
            f, shapes = functools.partial(lambda f, a, b: f(b, a), f), shapes[::-1]
        f, shapes = step(f, shapes, rng)
        names.append(step.__name__)
    return jax.jit(f)(*(small(rng, shape) for shape in shapes)), names


class CompositionsTest(harness.TracingTestCase):
    @parameterized.product(name=list(FUNCTIONS), seed=list(range(6)))
    @harness.sampled(12)
    def test_matches_the_oracle(self, name, seed):
        numerics = Numerics(accumulate="exact" if seed == 0 else "fast")
        ours = functools.partial(FUNCTIONS[name][0], n=numerics)
        (found, steps), (expected, _) = (
            composed(f, f"{name} {seed}") for f in (ours, reference(name))
        )
        np.testing.assert_array_equal(found, expected, str(steps))

    def test_every_public_function_is_here(self):
        functions = {name for name in jaxconv.__all__ if name.islower()} - {"explain", "lax"}
        self.assertEqual(set(FUNCTIONS), functions | {f"lax.{a}" for a in jaxconv.lax.__all__})

    def test_a_wrong_transpose_fails(self):
        @jax.custom_vjp
        def wrong(x, w):
            return reference("conv")(x, w)

        wrong.defvjp(lambda x, w: (wrong(x, w), (x, w)), lambda arrays, _: arrays)
        rng = random.Random(0)
        found, expected = (
            under_vjp(f, [X, W], rng)[0](np.ones((1, 5, 2), "float32"), np.ones(W, "float32"))
            for f in (wrong, reference("conv"))
        )
        self.assertFalse(np.array_equal(found, expected))


if __name__ == "__main__":
    absltest.main()
