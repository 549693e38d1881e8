"""The backward kernels: interpreted, lowered for CUDA, compiled for sm_90a and, with a GPU, run."""

import dataclasses
import functools
import os
import re
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check.problems import CausalProblem, RmsNormProblem
from jaxconv.numerics import rounding
from jaxconv.pallas import gradients
from jaxconv.pallas.weight_tiling import WeightTiling
from jaxconv.spec.target import Target
from jaxconv.sweep import config
from jaxconv.testing import hopper

WAN = config.load("wan_full")
SHAPES = {
    "shared_taps": {"size": [9, 10], "kernel": [4, 1], "padding": 1, "dilation": [2, 1]},
    "strided": {
        "size": [7, 9],
        "kernel": [2, 2],
        "stride": [2, 3],
        "padding": 1,
        "dilation": [1, 2],
    },
    "one_row": {"size": [70], "kernel": 2, "padding": "causal", "batch": 2},
    "a_row_of_padding": {"size": [1, 9], "kernel": [2, 1], "padding": [[1, 0], 0]},
    "depth": {"size": [3, 2, 3], "kernel": [2, 1, 1], "stride": [2, 1, 1], "padding": [1, 0, 0]},
    "replicated": {
        "size": [2, 2, 3],
        "kernel": [2, 2, 1],
        "padding": 1,
        "padding_mode": "replicate",
    },
    "tails": {"size": [3, 5], "kernel": 1, "in_channels": 136, "out_channels": 33},
    "float32_cotangent": {"size": [9], "activation": "silu", "layout": "channels_first"},
    "both_split": {"size": [9], "dtype": "float32", "numerics": "ggml_cudnn", "bias": True},
    "fp8": {"size": [9], "dtype": "float8_e4m3fn", "weight_dtype": "float8_e5m2"},
    "norm": {"size": [9], "kernel": 1, "norm": True, "activation": "gelu", "residual": True},
}


def shape_case(name):
    return harness.case(**{"dtype": "bfloat16", "checks": ["gradients"]} | SHAPES[name])


def wan_defaults():
    tilings = (gradients.tiling_for(case.spec(), Target("cuda")) for case in WAN)
    return list({f"{t.rows} rows {t.cost.config.split()[0]}": t for t in tilings}.items())


def lowered_gradients(case):
    traced = case.gradient_function("pallas").trace(case.shapes(), case.output_type())
    return traced.lower(lowering_platforms=("cuda",)).as_text()


class RunTest(harness.TestCase):
    """Runs kernels in the interpreter, and on any Hopper GPU present."""

    @parameterized.parameters(*SHAPES)
    @harness.sampled(8)
    def test_against_the_oracle(self, name):
        self.check(shape_case(name), "pallas")

    @parameterized.named_parameters(wan_defaults())
    @harness.sampled(12)
    def test_each_wan_default_in_two_splits(self, tiles):
        small = harness.case(
            size=[tiles.rows + 1, 9], kernel=[tiles.shared_taps, 1], padding="same",
            in_channels=tiles.in_channels - 8, out_channels=tiles.out_channels - 8,
            dtype="bfloat16", patterns=["dyadic"], checks=["gradients"],
        )  # fmt: skip

        def choose(geometry, multiprocessors):
            return dataclasses.replace(tiles, geometry=geometry)

        with (
            mock.patch("jaxconv.pallas.weight_tiling.choose", choose),
            mock.patch.object(WeightTiling, "splits", 2),
        ):
            self.check(small, "pallas")

    @parameterized.parameters(
        {"channels": 40, "size": [70], "eps": 0, "activation": "relu"},
        {"channels": 32, "size": [9], "eps": 5, "clamp": True, "layout": "channels_first"},
        {"channels": 390, "size": [9], "activation": ["leaky_relu", 0.2], "dtype": "float16"},
    )
    @harness.sampled(2)
    def test_norm(self, **fields):
        self.check(
            RmsNormProblem(name="test", checks=["gradients"], patterns=["normal"], **fields),
            "pallas",
        )

    def test_norm_under_vmap_jvp_and_second_derivatives(self):
        x, gamma = harness.normal((2, 3, 16)), harness.normal((16,), seed=1)

        def results(implementation):
            norm = functools.partial(
                jaxconv.rms_norm, activation="silu", implementation=implementation
            )
            first = jax.grad(lambda x, gamma: jnp.sin(norm(x, gamma)).sum(), (0, 1))
            second = jax.grad(lambda gamma: first(x, gamma)[0].var())
            return (
                jax.vmap(first, (0, None))(x, gamma),
                second(gamma),
                jax.jvp(norm, *[(x, gamma)] * 2),
            )

        for backend in harness.backends("pallas"):
            with backend:
                actual, expected = (
                    jax.jit(results, static_argnums=0)(n) for n in ("pallas", "xla")
                )
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)

    def test_bfloat16_terms_add_up_exactly(self):
        values = np.float32([1 + 2**-23, -np.pi, 3.4028235e38, np.inf, -np.inf, 0, 1e-20])
        terms = rounding.bfloat16_terms(jnp.asarray(values), "float32")
        self.assert_values(sum(np.asarray(each, float) for each in terms), values)


class LowerTest(harness.TestCase):
    """Lowers for CUDA, on any host."""

    @parameterized.parameters(
        (next(case for case in WAN if case.flop_share > 30), 2),
        (harness.case(CausalProblem, size=[2, 8, 8], dtype="bfloat16", norm=True), 4),
    )
    def test_grad_uses_only_kernels(self, case, kernels):
        text = lowered_gradients(case)
        self.assertLen(re.findall(r"custom_call @mosaic_gpu", text), kernels)
        self.assertNotRegex(text, r"stablehlo\.(convolution|dot)")

    def test_without_aliasing_the_weight_gradient_uses_xla(self):
        with mock.patch.dict(os.environ, JAXCONV_NO_ALIASING="1"):
            text = lowered_gradients(shape_case("shared_taps"))
        self.assertLen(re.findall(r"custom_call @mosaic_gpu", text), 1)
        self.assertIn("stablehlo.convolution", text)


class CompileTest(harness.TestCase):
    """Compiles for sm_90a, with no GPU."""

    def assemble(self, case):
        harness.require_compiler(self)
        function = case.gradient_function("pallas")
        assembly = hopper.compile_for_hopper(function, case.shapes(), case.output_type())
        self.assertEqual((assembly.spilled_bytes, assembly.serialised), (0, False))
        self.assertEmpty(assembly.opcodes & {"UBLKCP", "ATOM", "ATOMG", "RED", "REDG", "UTMAREDG"})
        return assembly

    @parameterized.named_parameters((case.name, case) for case in WAN)
    @harness.sampled(16)
    def test_wan(self, case):
        assembly = self.assemble(case)
        self.assertEqual((assembly.kernels, "HGMMA" in assembly.opcodes), (2, True))

    @parameterized.parameters("one_row", "strided", "norm")
    @harness.sampled(3)
    def test_each_path(self, name):
        self.assemble(dataclasses.replace(shape_case(name), batch=5))

    @parameterized.parameters(96, 192, 384, 8192)
    @harness.sampled(4)
    def test_norm(self, channels):
        fields = {"out_dtype": "bfloat16", "activation": "silu", "eps": 1e-12, "clamp": True}
        self.assemble(RmsNormProblem(name="test", size=[999], channels=channels, **fields))


if __name__ == "__main__":
    absltest.main()
