"""`rms_norm`, and the same norm in a convolution's epilogue."""

import dataclasses
import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from fixtures import torch_layers
from jax.test_util import check_grads

import jaxconv
from jaxconv import Norm, Numerics
from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS
from jaxconv.sweep import config
from jaxconv.testing import oracle, rms_norm_error_bound

ALL = tuple(NORM_IMPLEMENTATIONS)
each_implementation = parameterized.parameters(*ALL)
WAN = {"eps": 1e-12, "clamp": True}


@harness.sampled(2)
class RmsNormTest(harness.TestCase):
    def assert_near_the_oracle(self, y, x, gamma, **options):
        error = np.abs(np.asarray(y, float) - oracle.rms_norm(x, gamma, **options).astype(float))
        np.testing.assert_array_less(error, 1e-30 + rms_norm_error_bound(x, gamma, **options))

    @parameterized.named_parameters(
        (f"{case.name} {implementation}", case, implementation)
        for case in config.load("rms_norm")
        for implementation in ALL
    )
    @harness.sampled(6)
    def test_bundled_config(self, case, implementation):
        """`fused` compares the float16 output with the float32 one and a cast."""
        checks = case.checks if case.channels == 17 else ["forward", "fused"]
        self.check(dataclasses.replace(case, checks=checks), implementation)

    @parameterized.product(implementation=ALL, channels=[128, 512])
    def test_its_half_output_feeds_a_pointwise_conv(self, implementation, channels):
        x, gamma = harness.normal((1, 2, 3, 17, channels)), harness.normal((channels,))
        w = harness.normal((1, 1, 1, channels, 8), "float16", scale=0.1)
        norm = functools.partial(jaxconv.rms_norm, activation="silu", implementation=implementation)
        conv = functools.partial(jaxconv.conv, w=w, numerics=Numerics.preset("ggml_cudnn"))
        for backend in harness.backends(implementation):
            with backend:
                chained = jax.jit(lambda x: conv(norm(x, gamma, out_dtype="float16")))(x)
                self.assert_bitwise(chained, conv(np.asarray(norm(x, gamma)).astype("float16")))

    @each_implementation
    def test_a_compiled_function_repeats_and_follows_its_inputs(self, implementation):
        pairs = [(harness.normal((5, 24), seed=n), harness.normal((24,), seed=n)) for n in (0, 1)]
        (x, gamma), (new_x, new_gamma) = pairs
        for backend in harness.backends(implementation):
            with backend:
                norm = jax.jit(functools.partial(jaxconv.rms_norm, implementation=implementation))
                first = norm(x, gamma)
                for arrays in ((new_x, gamma), (x, new_gamma)):
                    self.assert_near_the_oracle(norm(*arrays), *arrays)
                self.assert_bitwise(norm(x, gamma), first)

    @harness.jitted_and_not
    @harness.cross([{}, WAN], implementation=ALL)
    def test_squares_that_overflow_float16(self, **options):
        x, gamma = np.full((2, 96), 30, "float16"), np.ones(96, "float16")
        for backend in harness.backends(options["implementation"]):
            with backend:
                y = self.variant(functools.partial(jaxconv.rms_norm, **options))(x, gamma)
            self.assert_bitwise(y, np.ones_like(x))

    def test_the_two_forms_by_hand(self):
        x, gamma = np.float32([[3, 4, 0, 0], [0.3, 0.4, 0, 0]]), np.float32([1, -2, 5, 5])
        for norm in (jaxconv.rms_norm, oracle.rms_norm):
            raised = norm(x[:1], gamma, eps=9.75)  # The mean square is 6.25.
            np.testing.assert_allclose(raised, [[0.75, -2, 0, 0]], 1e-6)
            clamped = norm(x, gamma, eps=2, clamp=True)  # The norms are 5 and 0.5.
            np.testing.assert_allclose(clamped, [[1.2, -3.2, 0, 0], [0.3, -0.8, 0, 0]], 1e-6)

    @parameterized.product(name=list(torch_layers.NORMS), implementation=["xla", "oracle"])
    def test_matches_pytorch(self, name, implementation):
        recorded = harness.recorded(torch_layers, name)
        arrays, g = {key: recorded[key] for key in ("x", "gamma")}, recorded["g"]
        options = torch_layers.NORMS[name] | {"activation": "silu"}
        if implementation == "oracle":
            y = oracle.rms_norm(**arrays, **options)
            gradients = oracle.rms_norm_gradients(g, **arrays, **options)
        else:
            y, pull_back = jax.vjp(lambda arrays: jaxconv.rms_norm(**arrays, **options), arrays)
            (gradients,) = pull_back(g)
        np.testing.assert_allclose(y, recorded["y"], rtol=1e-5, atol=1e-6)
        for key in arrays:
            np.testing.assert_allclose(gradients[key], recorded[f"d{key}"], rtol=1e-5, atol=1e-5)

    def test_the_gradient_of_a_row_of_zeros_is_finite(self):
        x, gamma = np.zeros((1, 4), "float32"), np.ones(4, "float32")
        dx = jax.grad(lambda x: jaxconv.rms_norm(x, gamma, **WAN).sum())(x)
        np.testing.assert_allclose(dx, np.full((1, 4), 2e12), 1e-6)

    @parameterized.parameters({}, {"clamp": True, "eps": 1.5, "layout": "channels_first"})
    @harness.exhaustive
    def test_second_order_against_finite_differences(self, **options):
        norm = jax.jit(functools.partial(jaxconv.rms_norm, activation="silu", **options))
        with jax.enable_x64():
            arrays = (harness.normal(shape, "float64") for shape in ((2, 3, 3), (3,)))
            check_grads(norm, tuple(arrays), order=2, eps=1e-5)

    @parameterized.parameters(
        ("xla", "channels_first", (1, None)),
        ("xla", "channels_last", (1, 0)),
        ("pallas", "channels_last", (1, None)),
    )
    def test_vmap(self, implementation, layout, axes):
        x, gamma = harness.normal((3, 2, 8, 8)), harness.normal((2, 8))
        norm = functools.partial(jaxconv.rms_norm, layout=layout, implementation=implementation)
        gammas = [gamma[0]] * 2 if axes[1] is None else gamma
        for backend in harness.backends(implementation):
            with backend:
                y = jax.vmap(norm, axes)(x, gamma[0] if axes[1] is None else gamma)
            for index in range(2):
                self.assert_near_the_oracle(y[index], x[:, index], gammas[index], layout=layout)

    @each_implementation
    def test_no_rows(self, implementation):
        x, gamma = np.zeros((0, 8), "float16"), np.ones(8, "float32")
        for backend in harness.backends(implementation):
            with backend:
                y = jaxconv.rms_norm(x, gamma, implementation=implementation)
            self.assertEqual((y.shape, y.dtype), (x.shape, x.dtype))


@harness.sampled(2)
class FusedNormTest(harness.TestCase):
    def block(self, channels, **fields):
        defaults = {"size": [3, 5], "padding": 1, "dtype": "bfloat16", "bias": True, "norm": WAN}
        defaults |= {"residual": True, "activation": "silu", "patterns": ["normal"]}
        return harness.case(out_channels=channels, **defaults | fields)

    @parameterized.product(implementation=["xla", "pallas"], channels=[5, 96, 192, 384])
    def test_with_the_value_before_the_norm(self, implementation, channels):
        self.check(self.block(channels, kernel=[1, 2], checks=["prenorm"]), implementation)

    @harness.each_implementation
    def test_gradients(self, implementation):
        problem = self.block(8, norm=True, layout="channels_first", checks=["forward", "gradients"])
        self.check(problem, implementation)

    @parameterized.parameters("fast", "exact")
    def test_tiles_hold_every_channel(self, accumulate):
        problem = self.block(48, in_channels=64, numerics={"accumulate": accumulate})
        problem = harness.tiled(problem, "xla", share=0)
        self.assertEqual(harness.plan(problem, "xla").tile[-1], 48)
        self.check(problem)
        self.assertLessEqual(harness.temporary_bytes(problem, "xla"), problem.workspace_limit)

    @parameterized.parameters("xla", "pallas")
    def test_the_norm_sees_the_value_before_it_is_stored(self, implementation):
        """257 is stored as 256, which would make the first result 1.5."""
        x, w = np.ones((1, 1, 1), "bfloat16"), np.full((1, 1, 1), 256, "bfloat16")
        options = {"norm": Norm(np.float32([3]), eps=512, clamp=True), "return_prenorm": True}
        for backend in harness.backends(implementation):
            with backend:
                both = jaxconv.conv(x, w, np.float32([1]), **options, implementation=implementation)
            self.assert_values(np.ravel(both), [1.5078125, 256])

    @harness.exhaustive
    def test_both_results_carry_derivatives(self):
        def fused(x, w, norm):
            return jaxconv.conv(x, w, norm=norm, activation="silu", return_prenorm=True)

        def apart(x, w, norm):
            z = jaxconv.conv(x, w)
            return jaxconv.rms_norm(z, norm.gamma, eps=norm.eps, activation="silu"), z

        with jax.enable_x64():
            x, w, gamma = (harness.normal(each, "float64") for each in ((2, 5, 3), (2, 3, 4), (4,)))
            arguments = x, w, Norm(jnp.asarray(gamma), eps=0.1)
            (ys, pull_fused), (_, pull_apart) = (jax.vjp(f, *arguments) for f in (fused, apart))
            jax.tree.map(np.testing.assert_allclose, pull_fused(ys), pull_apart(ys))
            check_grads(jax.jit(fused), arguments, order=2, eps=1e-5)

    @parameterized.parameters(((0, None),), ((None, 0),))
    def test_vmap(self, axes):
        x, w, gamma = (harness.normal(each) for each in ((2, 1, 5, 3), (2, 3, 4), (2, 4)))
        arrays = [
            each if axis == 0 else each[0] for each, axis in zip((x, gamma), axes, strict=True)
        ]

        def layer(x, gamma):
            return jaxconv.conv(x, w, norm=Norm(gamma), return_prenorm=True)

        last = [each[1] if axis == 0 else each for each, axis in zip(arrays, axes, strict=True)]
        for actual, expected in zip(jax.vmap(layer, axes)(*arrays), layer(*last), strict=True):
            np.testing.assert_allclose(actual[1], expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
