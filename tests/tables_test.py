"""One new row is enough to add an activation, a way to sum or a back end."""

import dataclasses
import functools
import typing
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.dispatch import implementations
from jaxconv.numerics import activations
from jaxconv.spec import activation, conv_arguments
from jaxconv.spec.accumulate.modes import ACCUMULATE_MODES, AccumulateName
from jaxconv.spec.activation import ACTIVATIONS, Activation, Definition, parse_activation
from jaxconv.sums import loop
from jaxconv.testing import oracle

SQUARED_RELU = Definition(
    lambda z, slope, ops: jnp.where(z <= 0, slope * z, z * z),
    lambda z, slope, ops: jnp.where(z <= 0, slope, 2 * z),
    default_parameter=0.01,
)
X, W = harness.dyadic((1, 10, 8)), harness.dyadic((3, 8, 8), seed=1)


def with_gradients(function, *arrays):
    @jax.jit
    def run(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(jnp.ones_like(y))

    return run(*arrays)


class ActivationTest(harness.TestCase):
    def assert_close(self, actual, expected):
        for one, other in zip(actual, expected, strict=True):
            one, other = np.float64(one), np.float64(other)
            np.testing.assert_allclose(one, other, rtol=2**-7, atol=1e-4 * np.abs(other).max())

    @parameterized.parameters(name for name in ("xla", "cpu", "pallas") if name in harness.ALL)
    @harness.sampled(2)
    def test_a_new_row_runs_forward_and_backward(self, implementation):
        """With a norm, "pallas" uses the row's `slope` in a kernel."""
        self.enter_context(mock.patch.dict(ACTIVATIONS, squared_relu=SQUARED_RELU))
        gamma = np.linspace(0.5, 2, 8, dtype="float32")

        def layer(x, w, gamma, **options):
            numerics = jaxconv.Numerics(out_dtype="float32")
            return jaxconv.conv(x, w, norm=jaxconv.Norm(gamma), numerics=numerics, **options)

        def by_hand(*arrays):
            z = layer(*arrays, implementation="reference")
            return jnp.where(z <= 0, 0.25 * z, z * z)

        expected = with_gradients(by_hand, X, W, gamma)
        fused = functools.partial(
            layer, activation=("squared_relu", 0.25), implementation=implementation
        )
        for backend in harness.backends(implementation):
            with backend:
                self.assert_close([fused(X, W, gamma)], expected[:1])
                self.assert_close(with_gradients(fused, X, W, gamma), expected)

    @parameterized.parameters(False, True)
    def test_the_properties_come_from_the_row(self, flag):
        row = dataclasses.replace(ACTIVATIONS["relu"], is_piecewise_linear=flag, only_masks=flag)
        self.enter_context(mock.patch.dict(ACTIVATIONS, new=row))
        build = functools.partial(conv_arguments.build_conv_spec, activation="new")
        self.assertEqual(build(X, W).has_bitwise_epilogue, flag)
        if not flag:
            with self.assertRaisesRegex(ValueError, "no integer form"):
                build(X.astype("int8"), W.astype("int8"))
        with self.assertRaisesRegex(ValueError, "not understood"):
            build(X, W, activation=("new", 0.5))

    @harness.needs_cpu_kernels
    def test_a_formula_that_the_cpu_kernels_cannot_translate_runs_in_xla(self):
        row = Definition(lambda z, *_: jnp.log(z), lambda z, *_: 1 / z)
        self.enter_context(mock.patch.dict(ACTIVATIONS, logarithm=row))
        explanation = jaxconv.explain(X, W, activation="logarithm")
        self.assertEqual(explanation.implementation, "xla")
        self.assertIn("no rule for JAX's 'log'", explanation.why_not["cpu"])

    @parameterized.parameters(*ACTIVATIONS)
    def test_backward_is_the_derivative_of_forward(self, name):
        z, chosen = np.linspace(-6, 6, 49, dtype="float32"), parse_activation(name)
        actual = activations.backward(np.ones_like(z), z, chosen)
        expected = oracle.activation_slope(np.float64(z), chosen)
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    def test_an_unknown_name_raises(self):
        with self.assertRaisesRegex(ValueError, "activation='mish' is unknown"):
            Activation("mish")


class OtherTablesTest(harness.TestCase):
    def test_a_new_way_to_sum(self):
        summer = mock.Mock(wraps=loop.SUMMERS["sequential"])
        self.enter_context(mock.patch.dict(ACCUMULATE_MODES, new=ACCUMULATE_MODES["sequential"]))
        self.enter_context(mock.patch.dict(loop.SUMMERS, new=summer))
        x, w = harness.normal((1, 10, 8)), harness.normal((3, 8, 8))
        conv = functools.partial(jaxconv.conv, stride=2, numerics=jaxconv.Numerics(None, "new"))
        options = {"stride": 2, "numerics": jaxconv.Numerics(accumulate="sequential")}
        y, dx, dw = with_gradients(conv, x, w)
        expected = oracle.conv_gradients(np.ones_like(y), x, w, **options)
        self.assert_bitwise(y, oracle.conv(x, w, **options))
        self.assert_bitwise(dx, expected["x"])
        self.assert_bitwise(dw, expected["w"])
        summer.assert_called()

    def test_a_new_back_end(self):
        table = implementations.IMPLEMENTATIONS
        passes = {
            name: mock.Mock(wraps=getattr(table["reference"], name))
            for name in ("forward", "sums", "weight_gradient")
        }
        row = dataclasses.replace(table["xla"], **passes)
        self.enter_context(mock.patch.dict(table, new=row))
        self.assertEqual(jaxconv.explain(X, W).implementation, "new")
        with_gradients(functools.partial(jaxconv.conv, stride=2), X, W)
        for each in passes.values():
            each.assert_called()

    def test_each_literal_type_lists_its_table(self):
        for names, table in (
            (activation.ActivationName, ACTIVATIONS),
            (AccumulateName, ACCUMULATE_MODES),
            (implementations.ImplementationName, implementations.IMPLEMENTATIONS),
            (implementations.NormImplementationName, implementations.NORM_IMPLEMENTATIONS),
        ):
            self.assertCountEqual(typing.get_args(names.__value__), table)


if __name__ == "__main__":
    absltest.main()
