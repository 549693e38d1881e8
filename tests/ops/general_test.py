"""Complex operands, more than three spatial axes, and transposed convolutions' edges."""

import re

import harness
import jax
import jax.numpy as jnp
import meshes
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.testing import error_bound, oracle

EXACT, SEQUENTIAL = Numerics(accumulate="exact"), Numerics(accumulate="sequential")


def data(shape, dtype="float32", make=harness.dyadic):
    if dtype != "complex64":
        return make(shape, dtype)
    return (make(shape, "float32") + 1j * make(shape, "float32", 1)).astype(dtype)


class AgainstTheOracle(harness.TestCase):
    def compare(self, op, arrays, **options):
        def run(arrays):
            y, pullback = jax.vjp(lambda a: getattr(jaxconv, op)(**a, **options), arrays)
            return y, pullback(y)[0]

        y, gradients = jax.jit(run)(arrays)
        np.testing.assert_array_equal(y, oracle.conv(**arrays, op=op, **options), strict=True)
        for name, expected in oracle.conv_gradients(y, **arrays, op=op, **options).items():
            np.testing.assert_array_equal(gradients[name], expected, name, strict=True)


class PlainPathTest(AgainstTheOracle):
    @parameterized.product(op=["conv", "conv_transpose"], numerics=[Numerics(), SEQUENTIAL])
    @harness.sampled(4)
    def test_complex(self, op, numerics):
        make = harness.normal if numerics.is_portable else harness.dyadic
        shapes = {"x": (2, 5, 4), "w": (3, 2, 2), "bias": (2,)}
        arrays = {name: data(shape, "complex64", make) for name, shape in shapes.items()}
        self.compare(op, arrays, stride=2, padding=1, groups=2, numerics=numerics)

    def test_real_arrays_are_promoted(self):
        x, w = data((1, 5, 2)), data((3, 2, 2), "complex64")
        y, pullback = jax.vjp(lambda x: jaxconv.conv(x, w, jnp.ones(2)), x)
        np.testing.assert_array_equal(y, jaxconv.conv(x, w.real) + 1 + 1j * jaxconv.conv(x, w.imag))
        self.assertEqual(pullback(y)[0].dtype, "float32")
        self.assertEqual(jaxconv.explain(x, w).out_dtype, "complex64")

    def test_complex_results_are_within_the_bound(self):
        x, w = (data(shape, "complex64", harness.normal) for shape in ((1, 9, 30), (3, 30, 4)))
        bound = error_bound(x, w)
        self.assertTrue((np.abs(jaxconv.conv(x, w) - oracle.conv(x, w)) <= bound).all())
        self.assertLess(bound.max(), 0.01)

    @parameterized.parameters(
        ({"activation": "relu"}, ValueError, "activation='relu' has no complex form"),
        ({"numerics": EXACT}, NotImplementedError, "takes no complex64"),
        ({"implementation": "pallas"}, NotImplementedError, "takes real numbers"),
    )
    def test_what_complex_numbers_lack(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.conv(data((1, 3, 1), "complex64"), data((1, 1, 1)), **options)

    @parameterized.parameters(
        ("conv", 4, {"padding": 1, "padding_mode": "reflect", "activation": "relu"}),
        ("conv", 5, {"stride": 2, "layout": "channels_first"}),
        ("conv_transpose", 4, {"stride": (2, 1, 1, 2)}),
    )
    def test_many_spatial_axes(self, op, rank, options):
        x = (1, 2, *[3] * rank) if "layout" in options else (1, *[3] * rank, 2)
        self.compare(op, {"x": data(x), "w": data((2,) * (rank + 2))}, **options)


class TransposedEdgesTest(AgainstTheOracle):
    @harness.cross(
        [
            {"stride": 2, "padding": "same"},
            {"stride": (3, 1), "padding": [(1, -1), (3, 2)], "dilation": (1, 3)},
            {"stride": 2, "padding": 1, "output_padding": 1, "padding_mode": ["zeros", "circular"]},
        ],
        way=["xla", None, "sequential"],
    )
    @harness.sampled(6)
    def test_circular(self, way, **options):
        is_ordered = way == "sequential"
        options |= {"numerics": SEQUENTIAL} if is_ordered else {"implementation": way}
        shapes = {"x": (2, 3, 2, 4), "w": (4, 3, 2, 2), "bias": (2,)}
        arrays = {
            n: data(s, make=harness.normal if is_ordered else harness.dyadic)
            for n, s in shapes.items()
        }
        self.compare("conv_transpose", arrays, **{"padding_mode": "circular"} | options, groups=2)

    @parameterized.product(implementation=[None, *["cpu"] * harness.HAS_CPU_KERNELS])
    def test_circular_keeps_the_least_limit(self, implementation):
        def lowered(limit):
            options = {"stride": 2, "padding": "same", "padding_mode": "circular"}
            options |= {"workspace_limit": limit, "implementation": implementation}
            call = jax.jit(lambda x, w: jaxconv.conv_transpose(x, w, **options))
            return call.lower(data((2, 3000, 3)), data((5, 3, 4)))

        with self.assertRaises(ValueError) as caught:
            lowered(0)
        least = int(re.search(r"at least (\d+)", str(caught.exception))[1])
        self.assertLessEqual(lowered(least).compile().memory_analysis().temp_size_in_bytes, least)

    def test_circular_is_the_transpose_of_conv(self):
        x, w = data((1, 6, 1)), data((4, 1, 1))
        options = {"stride": 2, "padding": 1, "padding_mode": "circular"}
        (expected,) = jax.linear_transpose(lambda x: jaxconv.conv(x, w, **options), x)(x[:, :3])
        self.assert_values(jaxconv.conv_transpose(x[:, :3], w, **options), expected)

    @parameterized.product(numerics=[EXACT, SEQUENTIAL], mode=[None, "explicit"])
    @harness.sampled(2)
    def test_a_trimmed_output_is_no_term_of_a_gradient(self, numerics, mode):
        def gradients(x, w):
            y, pullback = jax.vjp(lambda *a: jaxconv.conv_transpose(*a, **options), x, w)
            return pullback(jnp.ones_like(y))

        options = {"padding": [(2, 0)], "numerics": numerics}
        x, w = np.float32([np.inf, 1]).reshape(1, 2, 1), np.float32([np.inf, 1, 1]).reshape(3, 1, 1)
        expected = oracle.conv_gradients(np.ones((1, 2, 1)), x, w, op="conv_transpose", **options)
        if mode:
            self.enter_context(jax.set_mesh(meshes.mesh(mode, (2,))))
            x = jax.device_put(x, jax.P(None, "a"))
        dx, dw = map(np.ravel, jax.device_get(jax.jit(gradients)(x, w)))
        self.assert_values([*dx, *dw], [1, 2, 0, 1, np.inf])
        self.assert_values([*dx, *dw], [*expected["x"].ravel(), *expected["w"].ravel()])


class SampledGradientTest(harness.TestCase):
    def test_subnormal_cotangents_are_kept(self):
        b, tiny = np.float32([1e30]), np.float32([1e-39, 1e-39])
        call = lambda a: jaxconv.contract("ik,k->i", a, b, every=2, numerics=EXACT)  # noqa: E731
        (found,) = jax.vjp(call, jnp.ones((3, 1)))[1](tiny)
        np.testing.assert_allclose(found.ravel(), [1e-9, 0, 1e-9], rtol=1e-5)


class MessagesTest(harness.TestCase):
    X, W = np.ones((1, 5, 5, 1), "float32"), np.ones((3, 3, 1, 1), "float32")

    def error(self, function):
        with self.assertRaises((ValueError, TypeError)) as caught:
            function()
        return str(caught.exception)

    @parameterized.parameters(
        *((name, None) for name in ("glu", "selu", "celu", "prelu", "geglu", "relu6")),
        *((name, None) for name in ("gelu_fast", "gelu_new", "quick_gelu", "hard_silu")),
        ("ReLU", "relu"),
        ("LeakyReLU", "leaky_relu"),
        ("leaky_rleu", "leaky_relu"),
        ("sillu", "silu"),
    )
    def test_only_a_misspelt_activation_gets_a_suggestion(self, name, meant):
        message = self.error(lambda: jaxconv.conv(self.X, self.W, activation=name))
        self.assertIn(f"(did you mean {meant!r}?)" if meant else "is unknown; pass", message)

    @parameterized.parameters(
        *((name, None) for name in ("float8_e4m3b11fnuz", "float8")),
        ("bflaot16", "bfloat16"),
        ("float8e5m2", "float8_e5m2"),
    )
    def test_only_a_misspelt_format_gets_a_suggestion(self, name, meant):
        message = self.error(lambda: Numerics(operands=name))
        self.assertIn(f"(did you mean {meant!r}?)" if meant else "is unknown; pass", message)

    def test_complex_numbers_are_not_to_be_converted(self):
        message = self.error(lambda: jaxconv.rms_norm(self.X.astype("complex64"), jnp.ones(1)))
        self.assertIn("real and imaginary parts", message)
        self.assertNotIn("astype", message)

    def test_a_missing_batch_axis(self):
        self.assertIn("x[None]", self.error(lambda: jaxconv.conv(self.X[0], self.W)))

    def test_one_entry_is_for_every_axis(self):
        y = jaxconv.conv(self.X, self.W, stride=(2,), padding=[2], dilation=(2,))
        self.assert_bitwise(y, jaxconv.conv(self.X, self.W, stride=2, padding=2, dilation=2))


if __name__ == "__main__":
    absltest.main()
