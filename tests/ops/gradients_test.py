"""Derivatives, and conv under JAX's transformations."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.test_util import check_grads

import jaxconv
from jaxconv import Numerics
from jaxconv.testing import oracle


@harness.sampled(2)
class GradientsTest(harness.TestCase):
    @harness.jitted_and_not
    @harness.each_implementation
    @harness.sampled(4)
    def test_bias_gradient_is_summed_in_float32(self, implementation):
        x, w = np.ones((1, 80, 80, 1), "bfloat16"), np.ones((3, 3, 1, 2), "bfloat16")

        def loss(bias):
            return jaxconv.conv(
                x, w, bias, stride=2, padding=1, implementation=implementation
            ).sum()

        for backend in harness.backends(implementation):
            with backend:
                self.assert_values(
                    self.variant(jax.grad(loss))(np.zeros(2, "bfloat16")), [1600, 1600]
                )

    @harness.jitted_and_not
    @harness.each_implementation
    def test_half_precision_input_with_float32_output(self, implementation):
        def loss(x, w):
            numerics = Numerics(out_dtype="float32")
            return jaxconv.conv(x, w, numerics=numerics, implementation=implementation).sum()

        arrays = np.ones((1, 8, 4), "bfloat16"), np.ones((3, 4, 8), "bfloat16")
        for backend in harness.backends(implementation):
            with backend:
                dx, dw = self.variant(jax.grad(loss, (0, 1)))(*arrays)
            self.assert_values(dx[0].T, [[8, 16, 24, 24, 24, 24, 16, 8]] * 4)
            self.assert_bitwise(dw, np.full(dw.shape, 6, "bfloat16"))

    @parameterized.product(implementation=harness.ALL, kernel=[3, 4])
    def test_circular_gradient_is_the_exact_adjoint(self, implementation, kernel):
        x, w = harness.dyadic((1, 7, 2), "float32"), harness.dyadic((kernel, 2, 3), "float32")
        options = {"padding": "same", "padding_mode": "circular", "numerics": Numerics("float16")}
        g = harness.dyadic((1, 7, 3), "float32")
        basis = np.eye(x.size, dtype="float32").reshape(-1, 7, 2)
        expected = (oracle.conv(basis, w, **options) * g).sum((1, 2)).reshape(x.shape)
        for backend in harness.backends(implementation):
            with backend:
                conv = functools.partial(
                    jaxconv.conv, w=w, **options, implementation=implementation
                )
                self.assert_values(jax.vjp(conv, x)[1](g)[0], expected)

    @harness.each_implementation
    def test_roundings_are_straight_through(self, implementation):
        """The other operand is seen rounded; the tangent itself is not."""
        near_one = np.full((1, 1, 1), 1 + 2**-12, "float32")
        numerics = Numerics("float16", round_sum="bfloat16", round_result="bfloat16")
        conv = functools.partial(jaxconv.conv, numerics=numerics, implementation=implementation)
        for backend in harness.backends(implementation):
            with backend:
                y, tangent = jax.jvp(conv, (near_one, near_one), (near_one, near_one))
                gradients = jax.vjp(conv, near_one, near_one)[1](near_one)
            self.assert_values(y, np.ones((1, 1, 1)))
            self.assert_values(tangent, 2 * near_one)
            self.assert_values(gradients, [near_one, near_one])

    def test_a_widening_cast_after_a_gradient_keeps_its_rounding(self):
        def gradients(*arrays):
            both = jax.grad(lambda *arrays: jaxconv.conv(*arrays).astype("float32").sum(), (1, 2))(
                *arrays
            )
            return [each.astype("float32").ravel() + 0.5 for each in both]

        arrays = [np.ones(shape, "bfloat16") for shape in ((1, 257, 1), (1, 1, 1), (1,))]
        self.assert_values(jax.jit(gradients)(*arrays), [[256.5], [256.5]])

    @parameterized.parameters(
        ("xla", {"activation": "silu", "stride": 2, "padding": 2, "padding_mode": "reflect"}),
        ("im2col", {"padding": "causal", "dilation": 2}),
        ("reference", {"activation": "gelu", "stride": 3, "padding": 1}),
    )
    @harness.sampled(6)
    def test_second_order_against_finite_differences(self, implementation, options):
        def layer(x, w, bias, residual):
            return jaxconv.conv(
                x, w, bias, residual=residual, groups=2, **options, implementation=implementation
            )

        with jax.enable_x64():
            x, w, bias = (
                harness.normal(shape, "float64") for shape in ((2, 7, 4), (3, 2, 4), (4,))
            )
            residual = harness.normal(jax.eval_shape(layer, x, w, bias, None).shape, "float64")
            check_grads(jax.jit(layer), (x, w, bias, residual), order=2, eps=1e-5)


@harness.sampled(4)
class TransformationsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.w = harness.dyadic((2, 6, 8), "float32"), harness.dyadic((3, 8, 8), "float32")
        self.options = {"padding": "causal", "activation": "relu", "numerics": Numerics("float16")}

    def conv(self, implementation):
        return functools.partial(jaxconv.conv, **self.options, implementation=implementation)

    @parameterized.product(
        implementation=["xla", "pallas"],
        mapped=[("x",), ("x", "residual"), ("w",), ("x", "bias"), ("residual",)],
    )
    def test_vmap(self, implementation, mapped):
        fixed = {"x": self.x, "w": self.w, "bias": self.w[0, 0], "residual": self.x}
        stacked = {key: np.stack([fixed[key], -fixed[key] / 2], axis=1) for key in mapped}
        items = [fixed | {key: stacked[key][:, index] for key in mapped} for index in range(2)]
        for backend in harness.backends(implementation):
            with backend:
                y = jax.vmap(lambda some: self.conv(implementation)(**fixed | some), 1)(stacked)
            self.assert_values(y, [oracle.conv(**item, **self.options) for item in items])

    @harness.each_implementation
    def test_per_example_gradients(self, implementation):
        gradient = jax.grad(lambda x, w: self.conv(implementation)(x[None], w).sum(), (0, 1))
        expected = [
            oracle.conv_gradients(np.ones((1, 6, 8)), x[None], self.w, **self.options)
            for x in self.x
        ]
        for backend in harness.backends(implementation):
            with backend:
                dx, dw = jax.vmap(gradient, (0, None))(self.x, self.w)
            self.assert_values(dx, [each["x"][0] for each in expected])
            self.assert_values(dw, [each["w"] for each in expected])

    @harness.each_implementation
    def test_checkpoint_inside_scan(self, implementation):
        def loss(x, weights):
            step = jax.checkpoint(lambda x, w: (self.conv(implementation)(x, w), None))
            return lax.scan(step, x, weights)[0].sum()

        hidden = oracle.conv(self.x, self.w, **self.options)
        last = oracle.conv_gradients(np.ones(hidden.shape), hidden, -self.w, **self.options)
        first = oracle.conv_gradients(last["x"], self.x, self.w, **self.options)
        for backend in harness.backends(implementation):
            with backend:
                dx, dw = jax.jit(jax.grad(loss, (0, 1)))(self.x, jnp.stack([self.w, -self.w]))
            self.assert_values(dx, first["x"])
            self.assert_values(dw, [first["w"], last["w"]])

    @harness.each_implementation
    def test_hessian(self, implementation):
        """The Hessian of sum(y**2) / 2 with respect to w is the Gram matrix of the patches."""
        x, w = self.x[..., :1], self.w[:, :1, :1]
        conv = functools.partial(
            jaxconv.conv, x, numerics=Numerics("float16"), implementation=implementation
        )
        columns = oracle.im2col(x, (3,)).reshape(-1, 3)
        for backend in harness.backends(implementation):
            with backend:
                hessian = jax.hessian(lambda w: (conv(w) ** 2).sum() / 2)(w)
            self.assert_values(hessian.reshape(3, 3), columns.T @ columns)

    def test_without_jit(self):
        with jax.disable_jit():
            y, pull_back = jax.vjp(self.conv("xla"), self.x, self.w)
            dx, _ = pull_back(y)
        self.assert_values(y, oracle.conv(self.x, self.w, **self.options))
        self.assert_values(dx, oracle.conv_gradients(y, self.x, self.w, **self.options)["x"])

    def test_eager_calls_compile_once(self):
        jaxconv.conv(self.x, self.w, stride=[2], numerics=Numerics(jnp.float16))
        with jax.no_tracing():
            y = jaxconv.conv(-self.x, self.w, stride=2, numerics=Numerics("float16"))
        self.assert_values(y, oracle.conv(-self.x, self.w, stride=2))

    def test_pointwise_layer_in_a_loop_is_a_channels_last_operation(self):
        """XLA leaves a channels-first convolution in a loop to its slow fallback."""
        x, w = harness.dyadic((1, 256, 256), "float32"), harness.dyadic((256, 256, 1), "float32")
        conv = functools.partial(jaxconv.conv, layout="channels_first")
        looped = jax.jit(lambda x, w: lax.fori_loop(0, 2, lambda _, x: conv(x, w), x))
        self.assertNotIn("[b, f, 0]", looped.lower(x, w).as_text())
        self.assert_values(looped(x, w), conv(conv(x, w), w))


if __name__ == "__main__":
    absltest.main()
