"""Unchanged NNX, Linen and Equinox models under `with_numerics`."""

import importlib.util
import os
import unittest

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import linen, nnx

from jaxconv import Numerics, with_numerics

X = harness.normal((2, 6, 6, 3))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.down = nnx.Conv(3, 8, (3, 3), 2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 3, (4, 4), (2, 2), rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.down(x))
        return self.up(x + self.attention(x.reshape(2, -1, 8)).reshape(x.shape))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(8, (3, 3), 2, padding="CIRCULAR")(x))
        x += linen.remat(linen.MultiHeadDotProductAttention)(2)(x.reshape(2, -1, 8)).reshape(
            x.shape
        )
        return linen.ConvTranspose(3, (4, 4), (2, 2))(x)


def in_nnx():
    graph, state = nnx.split(NnxModel(nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state


def in_linen():
    return LinenModel().apply, jax.jit(LinenModel().init)(jax.random.key(0), X)


def in_equinox():
    if not (os.environ.get("CI") or importlib.util.find_spec("equinox")):
        raise unittest.SkipTest("needs Equinox")
    import equinox
    from equinox import nn

    def one(layers, x):
        x = jax.nn.relu(layers[0](x))
        tokens = x.reshape(8, -1).T
        return layers[2](x + layers[1](tokens, tokens, tokens).T.reshape(x.shape))

    key = jax.random.key(0)
    layers = (
        nn.Conv2d(3, 8, 3, 2, 1, key=key),
        nn.MultiheadAttention(2, 8, key=key),
        nn.ConvTranspose2d(8, 3, 4, 2, 1, key=key),
    )
    arrays, rest = equinox.partition(layers, equinox.is_array)
    return lambda a, x: jax.vmap(one, (None, 0))(equinox.combine(a, rest), x.swapaxes(1, 3)), arrays


class ModelsTest(harness.TracingTestCase):
    @parameterized.parameters(in_nnx, in_linen, in_equinox)
    @harness.sampled(3)
    def test_same_results_and_gradients_until_operands_are_rounded(self, build):
        apply, parameters = build()

        def run(model):
            y, pullback = jax.vjp(model, parameters, X)
            return y, pullback(y)

        expected = jax.jit(lambda: run(apply))()
        for ours in (lambda: run(with_numerics(apply)), with_numerics(lambda: run(apply))):
            jax.tree.map(
                lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), jax.jit(ours)(), expected
            )
        rounded = with_numerics(apply, Numerics(operands="float8_e4m3fn"))
        error = jnp.abs(jax.jit(rounded)(parameters, X) - expected[0]).max()
        self.assertBetween(error / jnp.abs(expected[0]).max(), 1e-3, 0.2)
        report = rounded.report(parameters, X)
        self.assertEqual(
            [op.kind for op in report.replaced], ["convolution", *["dot"] * 6, "convolution"]
        )
        self.assertEmpty(report.left)

    @parameterized.parameters(
        lambda model, x: with_numerics(model)(x),
        lambda model, x: with_numerics(model.__call__)(x),
        lambda model, x: with_numerics(lambda model: model(x))(model),
        lambda model, x: nnx.jit(with_numerics(lambda model: model(x)))(model),
        lambda model, x: nnx.jit(lambda model: with_numerics(model)(x))(model),
    )
    @harness.sampled(5)
    def test_nnx_state_is_updated(self, call):
        def build(rngs):
            layers = (
                nnx.Linear(3, 4, rngs=rngs),
                nnx.BatchNorm(4, rngs=rngs),
                nnx.Dropout(0.5, rngs=rngs),
            )
            return nnx.Sequential(*layers)

        ours, theirs = build(nnx.Rngs(0)), build(nnx.Rngs(0))
        for _ in range(2):
            np.testing.assert_allclose(call(ours, X), theirs(X), atol=1e-5)
        np.testing.assert_allclose(ours.layers[1].mean[...], theirs.layers[1].mean[...], atol=1e-6)

    def test_an_nnx_model_under_jit_and_grad(self):
        model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
        np.testing.assert_allclose(jax.jit(with_numerics(model))(X), model(X), atol=1e-5)
        loss = lambda model: model(X).sum()  # noqa: E731
        for gradient in (nnx.grad(with_numerics(loss)), with_numerics(nnx.grad(loss))):
            np.testing.assert_allclose(
                gradient(model).kernel[...], nnx.grad(loss)(model).kernel[...], atol=1e-4
            )

    def test_it_decorates_a_method(self):
        class Layer(nnx.Linear):
            __call__ = with_numerics(nnx.Linear.__call__, Numerics(operands="float8_e4m3fn"))

        layer = Layer(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.assertEqual(layer(jnp.float32([1.03125])), 1)


if __name__ == "__main__":
    absltest.main()
