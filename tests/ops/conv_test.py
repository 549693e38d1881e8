"""The meaning of conv's arguments, in every implementation."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from fixtures import torch_cases
from jax import lax

import jaxconv
from jaxconv.testing import oracle

GEOMETRIES = {
    "1d": {"size": [21], "kernel": 4, "stride": 3, "dilation": 2, "padding": [[5, 1]]},
    "2d_cropped": {"size": [9, 12], "padding": [[-1, 2], [3, -2]], "layout": "channels_first"},
    "2d_modes": {"size": [5, 6], "padding": 2, "padding_mode": ["reflect", "circular"]},
    "3d_causal": {
        "size": [2, 4, 5],
        "kernel": [3, 1, 2],
        "padding": "causal",
        "padding_mode": ["replicate", "zeros", "zeros"],
    },
}


@harness.sampled(4)
class ConvTest(harness.TestCase):
    @harness.jitted_and_not
    @parameterized.product(implementation=harness.ALL, geometry=list(GEOMETRIES))
    def test_matches_oracle(self, implementation, geometry):
        problem = harness.case(
            **GEOMETRIES[geometry], dtype="bfloat16", bias=True, residual=True, patterns=["dyadic"]
        )
        self.check(problem, implementation, self.variant)

    @parameterized.product(
        implementation=harness.ALL,
        activation=["relu", "silu", "gelu", "leaky_relu", ("leaky_relu", 0.1)],
    )
    @harness.sampled(12)
    def test_activation(self, implementation, activation):
        problem = harness.case(
            size=[19],
            dtype="float16",
            numerics={"out_dtype": "float32"},
            bias="float32",
            activation=activation,
            patterns=["normal"],
            checks=["forward", "gradients"],
        )
        self.check(problem, implementation)

    @harness.cross(
        [
            {"dtype": "float64"},
            {"dtype": "float32", "weight_dtype": "bfloat16"},
            {"dtype": "float16", "weight_dtype": "bfloat16", "bias": "float64"},
            {"numerics": {"operands": "tf32"}},
            {"numerics": {"operands": ["float16", "none"], "accumulator": "float64"}},
            {"dtype": "float64", "numerics": {"operands": "bfloat16", "out_dtype": "float16"}},
            {"groups": 2},
            {"groups": 8, "out_channels": 16, "stride": 2},
            {"size": [70], "kernel": 41, "groups": 4, "stride": 2},
        ],
        implementation=harness.PURE_JAX,
    )
    @harness.sampled(12)
    def test_types_and_groups(self, implementation, **fields):
        defaults = {"size": [6, 7], "padding": "same", "checks": ["forward", "gradients"]}
        self.check(harness.case(**defaults | fields, patterns=["normal"]), implementation)

    @harness.jitted_and_not
    @harness.each_implementation
    def test_asymmetric_and_causal_padding_with_stride(self, implementation):
        x, w = np.arange(1, 9, dtype="float16").reshape(1, 8, 1), np.ones((4, 1, 1), "float16")
        for padding, expected in (([(2, 0)], [3, 10, 18, 26]), ("causal", [1, 6, 14, 22])):
            conv = functools.partial(
                jaxconv.conv, stride=2, padding=padding, implementation=implementation
            )
            for backend in harness.backends(implementation):
                with backend:
                    self.assert_values(self.variant(conv)(x, w).ravel(), expected)

    @harness.each_implementation
    def test_strided_and_dilated_half_precision(self, implementation):
        options = {"stride": 2, "dilation": 2, "padding": "same", "layout": "channels_first"}
        problem = harness.case(
            batch=2, size=[16], in_channels=4, out_channels=16, dtype="bfloat16", **options
        )
        self.check(problem, implementation)

    @harness.jitted_and_not
    @harness.each_implementation
    def test_empty_batch(self, implementation):
        arrays = (
            np.zeros((0, 5, 2), "float16"),
            np.ones((3, 2, 4), "float16"),
            np.ones(4, "float16"),
        )
        conv = functools.partial(jaxconv.conv, activation="silu", implementation=implementation)
        for backend in harness.backends(implementation):
            with backend:
                y, pull_back = jax.vjp(self.variant(conv), *arrays)
                self.assertEqual((y.shape, y.dtype), ((0, 3, 4), jnp.float16))
                for gradient, array in zip(pull_back(y), arrays, strict=True):
                    self.assert_values(gradient, np.zeros(array.shape))

    @parameterized.parameters(1, 2, 3)
    def test_same_padding_is_xlas(self, stride):
        for size, taps, dilation in np.ndindex(6, 4, 2):
            x, w = harness.dyadic((1, size + 1, 1), "float32"), np.ones((taps + 1, 1, 1), "float32")
            span = taps * (dilation + 1) + 1
            amounts = lax.padtype_to_pads((size + 1,), (span,), (stride,), "SAME")
            conv = functools.partial(oracle.conv, x, w, stride=stride, dilation=dilation + 1)
            self.assert_values(conv(padding="same"), conv(padding=amounts))

    def test_a_pair_is_per_axis_in_2d_and_low_high_in_1d(self):
        ones = functools.partial(np.ones, dtype="float32")
        flat = jaxconv.conv(ones((1, 4, 1)), ones((1, 1, 1)), padding=(2, 0))
        self.assert_values(flat.ravel(), [0, 0, 1, 1, 1, 1])
        image = jaxconv.conv(ones((1, 4, 4, 1)), ones((1, 1, 1, 1)), padding=(2, 0))
        self.assertEqual(image.shape, (1, 8, 4, 1))

    @parameterized.product(
        name=list(torch_cases.CASES), implementation=[*harness.ALL_BUT_PALLAS, "oracle"]
    )
    def test_matches_pytorch(self, name, implementation):
        recorded = harness.recorded(torch_cases, name)
        x, w, bias, g, *expected = (recorded[key] for key in torch_cases.ARRAYS)
        options = torch_cases.CASES[name]["options"] | {"layout": "channels_first"}
        if implementation == "oracle":
            gradients = oracle.conv_gradients(g, x, w, bias, **options).values()
            y = oracle.conv(x, w, bias, **options)
        else:
            conv = functools.partial(jaxconv.conv, **options, implementation=implementation)
            y, pull_back = jax.vjp(conv, x, w, bias)
            gradients = pull_back(g)
        for actual, wanted in zip((y, *gradients), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=2e-5)


@harness.sampled(2)
class PackingTest(harness.TestCase):
    @harness.jitted_and_not
    @harness.each_implementation
    def test_packed_weights_give_the_same_bits(self, implementation):
        x, w = harness.normal((2, 8, 5, 6), "float16"), harness.normal((5, 8, 2, 3), "float16")
        conv = functools.partial(
            jaxconv.conv, layout="channels_first", implementation=implementation
        )
        for backend in harness.backends(implementation):
            with backend:
                packed = jaxconv.pack_weights(w.transpose(0, 2, 3, 1), layout="ggml_packed")
                self.assert_bitwise(self.variant(conv)(x, packed), self.variant(conv)(x, w))

    @parameterized.parameters(
        ("channels_last", (0, 1, 2, 3)),
        ("channels_first", (3, 2, 0, 1)),
        ("ggml_packed", (3, 0, 1, 2)),
    )
    def test_every_order_packs_alike_and_rounds_once(self, layout, axes):
        w = harness.normal((2, 3, 4, 5))
        packed = jaxconv.pack_weights(w.transpose(axes), layout=layout, dtype=jnp.bfloat16)
        self.assert_bitwise(packed.values, w.astype(jnp.bfloat16))

    def test_gradient_of_packed_weights_is_packed(self):
        x, w = harness.dyadic((1, 6, 2), "float32"), harness.dyadic((3, 2, 4), "float32")
        gradient = jax.grad(lambda w: jaxconv.conv(x, w).sum())
        self.assert_bitwise(gradient(jaxconv.pack_weights(w)).values, gradient(w))


if __name__ == "__main__":
    absltest.main()
