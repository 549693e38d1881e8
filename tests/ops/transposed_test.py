"""`conv_transpose`."""

import functools

import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized
from fixtures import torch_layers
from jax.test_util import check_grads

import jaxconv
from jaxconv import Numerics
from jaxconv.check.problems import TransposedProblem
from jaxconv.sweep import config, peers
from jaxconv.testing import oracle

case = functools.partial(harness.case, TransposedProblem)


def column(*values, dtype="float16"):
    return np.array(values, dtype).reshape(-1, 1, 1)


@harness.sampled(2)
class TransposedTest(harness.TestCase):
    @harness.jitted_and_not
    @harness.each_implementation
    def test_the_kernel_is_not_flipped(self, implementation):
        x, w = column(1, 10).reshape(1, 2, 1), column(1, 2)
        layer = functools.partial(jaxconv.conv_transpose, stride=2, implementation=implementation)
        for backend in harness.backends(implementation):
            with backend:
                self.assert_values(self.variant(layer)(x, w).ravel(), [1, 2, 10, 20])

    @parameterized.parameters(
        ({}, [1, 2, 13, 24, 35, 40, 50]),
        ({"padding": 1}, [2, 13, 24, 35, 40]),
        ({"padding": 1, "output_padding": 1}, [2, 13, 24, 35, 40, 50]),
        ({"padding": (3, 0), "output_padding": 1}, [24, 35, 40, 50, 0]),
        ({"padding": (-1, 2)}, [0, 1, 2, 13, 24, 35]),
        ({"padding": "causal"}, [1, 2, 13, 24]),
        ({"padding": "same"}, [2, 13, 24, 35]),
    )
    def test_trimming_by_hand(self, options, expected):
        x, w = column(1, 10).reshape(1, 2, 1), column(1, 2, 3, 4, 5)
        for layer in (jaxconv.conv_transpose, functools.partial(oracle.conv, op="conv_transpose")):
            self.assert_values(layer(x, w, stride=2, **options).ravel(), expected)

    @parameterized.product(name=list(torch_layers.TRANSPOSED), implementation=["xla", "oracle"])
    def test_matches_pytorch(self, name, implementation):
        recorded = harness.recorded(torch_layers, name)
        arrays, g = {key: recorded[key] for key in ("x", "w", "bias")}, recorded["g"]
        options = torch_layers.TRANSPOSED[name]["options"] | {"layout": "channels_first"}
        if implementation == "oracle":
            y = oracle.conv(**arrays, **options, op="conv_transpose")
            gradients = oracle.conv_gradients(g, **arrays, **options, op="conv_transpose")
        else:
            layer = jax.jit(lambda arrays: jaxconv.conv_transpose(**arrays, **options))
            y, pull_back = jax.vjp(layer, arrays)
            (gradients,) = pull_back(g)
        np.testing.assert_allclose(y, recorded["y"], rtol=1e-5, atol=2e-5)
        for key in arrays:
            np.testing.assert_allclose(gradients[key], recorded[f"d{key}"], rtol=1e-5, atol=2e-5)

    def test_channels_last_weights_are_ordered_as_convs_are(self):
        """With one tap and no stride, the two are the same layer."""
        x, w = harness.dyadic((1, 3, 6), "float32"), harness.dyadic((1, 2, 12), "float32")
        self.assert_values(jaxconv.conv_transpose(x, w, groups=3), oracle.conv(x, w, groups=3))

    @harness.each_implementation
    def test_the_whole_epilogue(self, implementation):
        problem = case(
            size=[3, 4],
            stride=[1, 2],
            padding=[1, [0, 1]],
            dtype="float16",
            bias="float32",
            residual=True,
            norm=True,
            activation="silu",
            numerics={"round_sum": "bfloat16", "out_dtype": "float32"},
            patterns=["dyadic"],
            checks=[
                "forward",
                "prenorm",
                "fused",
                *(["gradients"] if implementation == "xla" else []),
            ],
        )
        self.check(problem, implementation)

    @parameterized.parameters(
        {"numerics": {"accumulate": "exact"}, "patterns": ["special"], "groups": 2},
        {"numerics": {"accumulate": "sequential"}, "patterns": ["cancelling"], "dilation": 2},
        {"numerics": {"rounding": "stochastic", "out_dtype": "bfloat16"}, "patterns": ["dyadic"]},
        {"dtype": "int8", "patterns": ["normal"], "checks": ["forward"]},
    )
    @harness.exhaustive
    def test_numerics(self, **fields):
        defaults = {"size": [5], "stride": 3, "kernel": 4, "checks": ["forward", "gradients"]}
        self.check(case(**defaults | fields, bias=True, padding=1))

    @parameterized.parameters(*harness.PURE_JAX)
    def test_no_work_is_spent_on_inserted_zeros(self, implementation):
        problem = config.load("inverse_stft")[1]
        needed = 2 * 128 * 512 * 257

        def flops(function):
            return jax.jit(function).lower(problem.shapes()).compile().cost_analysis()["flops"]

        self.assertEqual(problem.explain(implementation).flops, needed)
        self.assertBetween(flops(problem.function(implementation)), 0.9 * needed, 1.1 * needed)
        text = jax.jit(problem.function(implementation)).lower(problem.shapes()).as_text()
        self.assertNotRegex(text, r"lhs_dilate = \[[^]]*128")
        plain = jax.jit(peers.plain_lax(problem.spec())).lower(problem.shapes()).as_text()
        self.assertRegex(plain, r"lhs_dilate = \[128")

    def test_the_workspace_limit_holds(self):
        problem = case(size=[20, 30], stride=2, layout="channels_first", patterns=["dyadic"])
        problem = harness.tiled(problem, "xla", share=0)
        self.assertLessEqual(harness.temporary_bytes(problem, "xla"), problem.workspace_limit)
        self.check(problem)

    @harness.exhaustive
    def test_second_order_against_finite_differences(self):
        layer = functools.partial(jaxconv.conv_transpose, stride=2, padding=1, activation="gelu")
        with jax.enable_x64():
            arrays = (harness.normal(shape, "float64") for shape in ((2, 3, 2), (3, 2, 4), (4,)))
            check_grads(jax.jit(layer), tuple(arrays), order=2, eps=1e-5)

    @parameterized.parameters(((0, None),), ((None, 0),))
    def test_vmap(self, axes):
        stacked = harness.dyadic((2, 1, 3, 2), "float32"), harness.dyadic((2, 3, 2, 4), "float32")
        arrays = [each if axis == 0 else each[1] for each, axis in zip(stacked, axes, strict=True)]
        y = jax.vmap(functools.partial(jaxconv.conv_transpose, stride=2), axes)(*arrays)
        expected = oracle.conv(stacked[0][1], stacked[1][1], stride=2, op="conv_transpose")
        self.assert_values(y[1], expected)

    def test_empty_batch(self):
        x, w = np.zeros((0, 3, 2), "float16"), np.ones((3, 2, 4), "float16")
        y = jaxconv.conv_transpose(x, w, stride=2, numerics=Numerics(out_dtype="float32"))
        self.assertEqual((y.shape, y.dtype), ((0, 7, 4), "float32"))


if __name__ == "__main__":
    absltest.main()
