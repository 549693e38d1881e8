"""`im2col` moves data and does nothing else."""

import functools

import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.testing import oracle


class Im2colTest(harness.TestCase):
    def expect(self, x, kernel, expected, **options):
        for device in harness.devices():
            with jax.default_device(device):
                call = self.variant(
                    functools.partial(jaxconv.im2col, kernel_shape=kernel, **options)
                )
                self.assert_bitwise(call(x), expected)

    @harness.jitted_and_not
    def test_column_order_follows_the_layout(self):
        x = np.array([[[1, 10], [2, 20], [3, 30]]], "float32")
        self.expect(x, 2, np.array([[[1, 10, 2, 20], [2, 20, 3, 30]]], "float32"))
        first = np.array([[[1, 2, 10, 20], [2, 3, 20, 30]]], "float32")
        self.expect(x.swapaxes(1, 2), 2, first, layout="channels_first")

    @harness.jitted_and_not
    def test_float32_keeps_awkward_values_in_place(self):
        x = np.array([65536, 1.0001, np.inf, 1, np.nan, -0.0, 1e-40], "float32")
        expected = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), 3)[None]
        self.expect(x.reshape(1, -1, 1), 3, expected, padding=1)

    @harness.jitted_and_not
    @parameterized.product(dtype=["float16", "bfloat16"], kernel=[2, 40])
    def test_every_number_survives(self, dtype, kernel):
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        x = x[~np.isnan(x.astype("float32"))].reshape(1, -1, 1)
        self.expect(x, kernel, oracle.im2col(x, (kernel,), padding=1), padding=1)

    def test_gradient_is_summed_in_float32(self):
        gradient = jax.grad(lambda x: jaxconv.im2col(x, (20, 20), padding=19).sum())
        self.assert_values(gradient(np.ones((1, 2, 2, 1), "bfloat16")), np.full((1, 2, 2, 1), 400))

    @parameterized.parameters(3, 40)
    def test_empty_batch(self, kernel):
        self.assertEqual(
            jaxconv.im2col(np.ones((0, 50, 2), "f"), kernel).shape, (0, 51 - kernel, 2 * kernel)
        )

    @parameterized.parameters(
        ({"out_dtype": "int32"}, "out_dtype='int32' is an integer type"),
        ({"kernel_shape": (3, 3)}, "kernel_shape=.* 2 entries"),
        ({"kernel_shape": 0}, "kernel_shape=0"),
        ({"kernel_shape": 6}, "larger than the padded input"),
    )
    def test_bad_input(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.im2col(np.ones((1, 5, 2), "float32"), **{"kernel_shape": 3} | changes)


if __name__ == "__main__":
    absltest.main()
