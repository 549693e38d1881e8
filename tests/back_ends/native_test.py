"""The native preset, its fields, and the values of what "xla" traces for a GPU or TPU."""

import contextlib
import dataclasses
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
import random_cases
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check.problems import TransposedProblem
from jaxconv.dispatch import request
from jaxconv.spec.target import Target
from jaxconv.sums import fast, loop
from jaxconv.sweep import peers
from jaxconv.testing import oracle

NATIVE = jaxconv.Numerics.preset("native")
BOTH = {"checks": ["forward", "gradients"], "dtype": "bfloat16"}
LAYER = {"size": [5, 9], "padding": "same", "bias": True, "residual": True} | BOTH


@contextlib.contextmanager
def traced_for(platform):
    """Makes the CPU run what that platform would be given."""
    summer, library_dot = fast.summer, fast.library_dot
    with (
        jax.default_device(harness.devices()[0]),
        mock.patch.object(request, "target_for", lambda *_: Target(platform)),
        mock.patch.dict(loop.SUMMERS, fast=lambda spec, _: summer(spec, platform)),
        mock.patch.object(fast, "library_dot", lambda *given: library_dot(*given[:3], platform)),
    ):
        yield


class FieldsTest(harness.TestCase):
    def test_cotangents_are_rounded_before_the_backward_sums(self):
        def gradients(numerics):
            ones = jnp.ones((1, 1, 1)), jnp.ones((1, 1, 1)), jnp.ones(1)
            pull_back = jax.vjp(lambda *a: jaxconv.conv(*a, numerics=numerics), *ones)[1]
            return [each.item() for each in pull_back(jnp.full((1, 1, 1), 259.0))]

        self.assertEqual(gradients(jaxconv.Numerics()), [259] * 3)
        self.assertEqual(gradients(jaxconv.Numerics(cotangents="bfloat16")), [260] * 3)

    def test_a_tangent_is_not_rounded(self):
        def conv(x):
            return jaxconv.conv(x, ones, numerics=jaxconv.Numerics(cotangents="bfloat16"))

        ones = jnp.ones((1, 1, 1))
        self.assertEqual(jax.jvp(conv, [ones], [259 * ones])[1], 259)

    def test_each_addition_is_rounded(self):
        x, w, bias = (
            jnp.full(s, v, "bfloat16") for s, v in (((1, 1, 1), 256), ((1,) * 3, 1), (1, 1))
        )
        for numerics, expected in ((jaxconv.Numerics(), 258), (NATIVE, 256)):
            numerics = dataclasses.replace(numerics, precision=None)
            self.assertEqual(jaxconv.conv(x, w, bias, residual=w, numerics=numerics), expected)

    @parameterized.product(
        implementation=harness.ALL,
        numerics=["native", {"cotangents": "float16", "round_adds": "float16"}],
    )
    @harness.sampled(5)
    def test_every_back_end_agrees_with_the_oracle(self, implementation, numerics):
        options = {"activation": ["leaky_relu", 0.3], "patterns": ["normal"], "numerics": numerics}
        self.check(harness.case(**LAYER, **options), implementation)

    @parameterized.parameters(
        (harness.case, LAYER | {"activation": ["leaky_relu", 0.3]}),
        (harness.case, LAYER | {"kind": TransposedProblem, "stride": 2}),
        (harness.contraction, {"subscripts": "ik,kj", "a_shape": [5, 7], "b_shape": [7, 3]} | BOTH),
    )
    @harness.exhaustive
    def test_a_portable_mode_keeps_the_oracle_s_bits(self, make, fields):
        numerics = {"preset": "native", "accumulate": "exact", "cotangents": "float8_e5m2"}
        self.check(make(**fields, numerics=numerics, patterns=["normal"]))

    @parameterized.parameters("bfloat16", "float16", "float32")
    @harness.sampled(3)
    def test_the_preset_rounds_where_lax_does(self, dtype):
        """On a GPU, this also shows that cuDNN sums half-precision operands in float32."""
        layer = harness.case(**LAYER | {"dtype": dtype, "in_channels": 64, "activation": "relu"})
        arrays, plain = layer.make_arrays("dyadic"), peers.plain_lax(layer.spec())
        stated = dataclasses.replace(NATIVE, precision=None)
        y = layer.function(None, numerics=stated)(arrays)
        self.assert_values(y, plain(arrays))  # Outside `jit`, each operation is rounded.
        self.assert_values(y, oracle.conv(**layer.arguments(arrays) | {"numerics": NATIVE}))

    @parameterized.parameters(
        ({"cotangents": "int32"}, "cotangents='int32'"),
        ({"precision": "fastest"}, "precision='fastest'"),
        ({"precision": "default", "accumulate": "exact"}, "pass precision=None"),
    )
    def test_bad_input(self, fields, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.Numerics(**fields)


class AcceleratorPathTest(harness.TracingTestCase):
    @parameterized.parameters(range(18))
    @harness.sampled(12)
    def test_a_random_layer(self, seed):
        layer = random_cases.random_case(seed)
        if seed % 2:  # Half-precision sums, and the split of a float32 cotangent.
            layer = dataclasses.replace(layer, dtype="bfloat16", numerics={})
        with traced_for(("cuda", "tpu", "rocm")[seed % 3]):
            self.check(layer)

    @parameterized.product(activation=["none", "silu"], numerics=[{}, "native"])
    @harness.sampled(4)
    def test_a_transposed_layer(self, **fields):
        with traced_for("cuda"):
            self.check(harness.case(TransposedProblem, **LAYER, stride=2, **fields))

    @parameterized.parameters("conv", "conv_transpose")
    @harness.sampled(2)
    def test_the_preset_without_barriers(self, op):
        """A CPU skips roundings as a GPU may, so the data is such that none changes a value."""
        rng = np.random.default_rng(0)
        x, w, bias = (
            rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in ((2, 9, 4), (3, 4, 5), 5)
        )
        options = {"stride": 2, "activation": "relu", "numerics": NATIVE}
        with traced_for("cuda"):
            y, pull_back = jax.vjp(lambda *a: getattr(jaxconv, op)(*a, **options), x, w, bias)
            gradients = pull_back(g := jnp.sign(y - 1))
        self.assert_values(y, oracle.conv(x, w, bias, op=op, **options))
        expected = oracle.conv_gradients(np.asarray(g), x, w, bias, op=op, **options)
        for actual, name in zip(gradients, ("x", "w", "bias"), strict=True):
            self.assert_values(actual, expected[name])

    def test_a_half_precision_dot(self):
        with traced_for("cuda"):
            self.check(harness.contraction("bik,bjk->jbi", [2, 5, 7], [2, 3, 7], **BOTH))

    def test_a_long_int8_sum_wraps(self):
        a = np.full((1, 3 * 2**16), -128, np.int8)
        for context in (*harness.backends("xla"), traced_for("cuda")):
            with context:
                self.assertEqual(jaxconv.contract("ik,jk", a, a), 3 * 2**30 - 2**32)
            jax.clear_caches()


if __name__ == "__main__":
    absltest.main()
