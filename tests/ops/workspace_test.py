"""`workspace_limit`, and arrays too large for 32-bit indices."""

import dataclasses
import math

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv


@harness.sampled(2)
class WorkspaceTest(harness.TestCase):
    @parameterized.product(
        implementation=harness.ALL_BUT_PALLAS,
        dtype=["float32", "bfloat16", "float16"],
        layout=["channels_last", "channels_first"],
    )
    @harness.sampled(12)
    def test_memory_does_not_grow_with_the_clip(self, implementation, **fields):
        def temporary_bytes(frames):
            problem = harness.case(
                size=[frames, 480, 832],
                in_channels=96,
                out_channels=96,
                padding="causal",
                bias=True,
                activation="silu",
                workspace_limit=256 * 2**20,
                **fields,
            )
            return harness.temporary_bytes(problem, implementation)

        short = temporary_bytes(4)
        self.assertBetween(short, 1, 256 * 2**20)
        self.assertEqual(temporary_bytes(40), short)

    @parameterized.parameters(*harness.ALL_BUT_PALLAS)
    def test_the_error_gives_the_least_limit_that_works(self, implementation):
        problem = harness.case(size=[5, 7], padding=1, bias=True, checks=["forward", "gradients"])
        least = harness.least_workspace(problem, implementation)
        arrays = problem.make_arrays("ones")
        with self.assertRaisesRegex(ValueError, f"workspace_limit={least - 1} .* {least} bytes"):
            problem.function(implementation, workspace_limit=least - 1)(arrays)
        self.check(harness.tiled(problem, implementation, 0), implementation)

    @parameterized.product(implementation=harness.PURE_JAX, mode=["zeros", "reflect"])
    def test_partial_last_tile(self, implementation, mode):
        problem = harness.case(
            batch=2,
            size=[13, 9],
            padding=1,
            padding_mode=mode,
            residual=True,
            checks=["forward", "gradients"],
        )
        problem = harness.tiled(problem, implementation, 0.25)
        self.assertBetween(harness.plan(problem, implementation).tile[1], 2, 12)
        self.check(problem, implementation)

    @parameterized.parameters(*harness.PURE_JAX)
    def test_large_weights_are_tiled_too(self, implementation):
        problem = harness.case(
            size=[6],
            in_channels=64,
            out_channels=211,
            dtype="float16",
            bias=True,
            layout="channels_first",
        )
        problem = dataclasses.replace(problem, workspace_limit=64 * 211 * 3 * 2)
        self.assertBetween(harness.plan(problem, implementation).tile[-1], 2, 210)
        self.assertLessEqual(
            harness.temporary_bytes(problem, implementation), problem.workspace_limit
        )
        self.check(problem, implementation)


@harness.sampled(2)
class StatedMemoryTest(harness.TestCase):
    def temporary_bytes(self, function, dtype, *shapes):
        arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    @parameterized.parameters(
        ((4, 128, 5, 168), (128, 1, 3, 3), (1, 4)),
        ((2, 96, 700), (96, 2, 4), 2),
        ((1, 64, 6, 9, 40), (64, 1, 2, 3, 3), (1, 2, 3)),
    )
    def test_a_transposed_convolution_with_a_large_channels_first_input(self, x, w, stride):
        def call(x, w, limit):
            options = {"stride": stride, "padding": "same", "layout": "channels_first"}
            return jaxconv.conv_transpose(
                x, w, **options, workspace_limit=limit, implementation="xla"
            )

        limit = math.prod(x) * 4 * 4 // 3 + 100_000
        self.assertLessEqual(
            self.temporary_bytes(lambda *a: call(*a, limit), "float32", x, w), limit
        )

    @parameterized.product(implementation=[None, "xla"], layout=["channels_last", "channels_first"])
    def test_the_gradient_of_a_norm(self, implementation, layout):
        def loss(x, w, gamma):
            options = {"padding": 1, "norm": jaxconv.Norm(gamma), "activation": "silu"}
            options |= {
                "layout": layout,
                "workspace_limit": 2**28,
                "implementation": implementation,
            }
            return jaxconv.conv(x, w, **options).astype("float32").sum()

        shapes = (4, 480, 832, 96), (3, 3, 96, 96)
        x, w = shapes if layout == "channels_last" else ((4, 96, 480, 832), (96, 96, 3, 3))
        found = self.temporary_bytes(jax.grad(loss, (0, 1, 2)), "bfloat16", x, w, (96,))
        self.assertLessEqual(found, 4 * 2 * math.prod(x))

    @parameterized.parameters((65536, 64, 65536), (64, 2**24, 64))
    def test_a_large_half_precision_contraction(self, m, k, n):
        call = lambda a, b: jaxconv.contract("ik,kj->ij", a, b)  # noqa: E731
        for dtype in ("bfloat16", "float16"):
            self.assertLessEqual(self.temporary_bytes(call, dtype, (m, k), (k, n)), 2**30)


class LargeArraysTest(harness.TestCase):
    @harness.exhaustive
    def test_input_past_two_to_the_31(self):
        frames, side = 33, 1024  # With 64 channels, the last frame starts at element 2**31.

        @jax.jit
        def last_frames(values):
            x = jnp.broadcast_to(values[None, :, None, None, None], (1, frames, side, side, 64))
            w = jnp.ones((2, 1, 1, 64, 1), "float16")
            return jaxconv.conv(x, w, stride=(1, 1023, 1023), workspace_limit=2**28)[
                0, :, -1, -1, 0
            ]

        values = np.arange(frames, dtype="float16") / 64
        self.assert_values(last_frames(values), 2 * np.arange(frames - 1) + 1)

    @parameterized.parameters(*harness.PURE_JAX)
    def test_no_tile_has_a_patch_matrix_past_two_to_the_31(self, implementation):
        problem = harness.case(size=[40, 480, 832], in_channels=96, workspace_limit=2**50)
        self.assertLess(harness.plan(problem, implementation).workspace_bytes, 4 * 2**31)

    def test_what_cannot_be_indexed_is_refused(self):
        x, w = (jax.ShapeDtypeStruct(shape, "float16") for shape in ((1, 2**31, 1), (1, 1, 1)))
        with self.assertRaisesRegex(ValueError, "32-bit indices"):
            jaxconv.explain(x, w)
        video = jax.ShapeDtypeStruct((1, 4, 480, 832, 96), "float16")
        with self.assertRaisesRegex(ValueError, r"over 2\*\*31"):
            jax.eval_shape(lambda x: jaxconv.im2col(x, 3, padding=1), video)


if __name__ == "__main__":
    absltest.main()
