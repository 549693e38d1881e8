"""`causal_conv`: any chunking of a stream is the convolution of the whole clip."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv import Numerics
from jaxconv.check.problems import CausalProblem
from jaxconv.testing import error_bound, oracle


def streamed(x, w, chunks, **options):
    history, parts = None, []
    for start, stop in itertools.pairwise(itertools.accumulate(chunks, initial=0)):
        y, history = jaxconv.causal_conv(x[:, start:stop], w, history=history, **options)
        parts.append(y)
    return np.concatenate(parts, axis=1)


def chunkings(length):
    """Returns every way to cut a clip into chunks."""
    for cuts in itertools.product([False, True], repeat=length - 1):
        yield np.diff([0, *(1 + np.flatnonzero(cuts)), length]).tolist()


@harness.sampled(2)
class StreamTest(harness.TestCase):
    @parameterized.parameters(
        ("xla", "exact", "zeros", 1),
        ("xla", "sequential", "replicate", 2),
        ("xla", "fast", "replicate", 2),
        ("pallas", "fast", "zeros", 1),
    )
    def test_every_chunking_equals_conv(self, implementation, accumulate, mode, dilation):
        length = 3 if implementation == "pallas" else 4
        x, w = harness.normal((1, length, 3, 8), "float16"), harness.normal((3, 2, 8, 8), "float16")
        options = {
            "padding_mode": [mode, "zeros"],
            "dilation": (dilation, 1),
            "numerics": Numerics(accumulate=accumulate, out_dtype="float32"),
            "implementation": implementation,
        }
        for backend in harness.backends(implementation):
            with backend:
                whole = jaxconv.conv(x, w, padding="causal", **options)
                results = [streamed(x, w, chunks, **options) for chunks in chunkings(length)]
            for y in results:
                if (implementation, accumulate) != ("xla", "fast"):
                    self.assert_bitwise(y, whole)
                error = np.abs(y - oracle.conv(x, w, padding="causal", **options))
                self.assertTrue((error <= error_bound(x, w, padding="causal", **options)).all())

    @harness.cross(
        [
            {
                "size": [5, 3, 4],
                "chunks": [1, 3, 1],
                "padding_mode": "replicate",
                "kernel": [3, 1, 2],
            },
            {"size": [12], "chunks": [2, 8, 2], "stride": 2, "dilation": 2, "batch": 2},
            {"size": [3, 5], "chunks": [2, 1], "layout": "channels_first", "residual": True},
            {"size": [3, 1, 4], "chunks": [1, 2], "kernel": [3, 1, 1], "norm": True},
        ],
        implementation=["xla", "pallas"],
    )
    @harness.sampled(6)
    def test_geometries(self, implementation, **fields):
        fields |= {"dtype": "bfloat16", "patterns": ["normal"], "checks": ["forward", "whole"]}
        self.check(harness.case(CausalProblem, **fields), implementation)

    def test_an_exact_norm_does_not_depend_on_the_chunks(self):
        fields = {"size": [7, 3], "chunks": [1, 6], "out_channels": 40, "norm": True}
        fields |= {"numerics": {"accumulate": "exact"}, "activation": "silu"}
        self.check(harness.case(CausalProblem, **fields, patterns=["normal"], checks=["whole"]))

    @harness.each_implementation
    def test_stride_with_each_length_of_history(self, implementation):
        x, w = np.arange(1, 9, dtype="float16").reshape(1, 8, 1), np.ones((4, 1, 1), "float16")
        for length, expected in ((2, [3, 10, 18, 26]), (None, [1, 6, 14, 22])):
            options = {"stride": 2, "history_length": length, "implementation": implementation}
            for backend in harness.backends(implementation):
                with backend:
                    self.assert_values(streamed(x, w, [4, 4], **options).ravel(), expected)

    @harness.jitted_and_not
    @parameterized.parameters(("zeros", [0, 0, 0, 1]), ("replicate", [1, 1, 1, 1]))
    def test_the_history_is_the_last_inputs(self, mode, expected):
        x, w = np.arange(1, 9, dtype="float32").reshape(1, 8, 1), np.ones((3, 1, 1), "float32")
        step = self.variant(functools.partial(jaxconv.causal_conv, dilation=2, padding_mode=mode))
        first = jaxconv.initial_history(x, w, dilation=2, padding_mode=mode)
        self.assert_values(first.ravel(), [expected[0]] * 4)
        _, history = step(x[:, :1], w)
        self.assert_values(history.ravel(), expected)
        _, history = step(x[:, 1:3], w, history=history)
        self.assert_values(history.ravel(), [expected[0], 1, 2, 3])
        self.assert_values(step(x[:, 3:], w, history=history)[1].ravel(), [5, 6, 7, 8])

    def test_the_history_keeps_every_bit(self):
        x = np.uint16([1, 0x8000, 0x7FC1, 0x8001]).view("bfloat16").reshape(1, 4, 1)
        w = np.ones((4, 1, 1), "bfloat16")
        _, history = jaxconv.causal_conv(x[:, 3:], w, history=x[:, :3])
        self.assertEqual(np.asarray(history).tobytes(), x[:, 1:].tobytes())

    def test_one_tap_has_an_empty_history(self):
        x, w = harness.dyadic((1, 3, 2), "float32"), harness.dyadic((1, 2, 2), "float32")
        self.assertEqual(jaxconv.initial_history(x, w).shape, (1, 0, 2))
        self.assert_values(streamed(x, w, [1, 2]), x @ w[0])


@harness.sampled(2)
class TransformationsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.w = harness.dyadic((2, 4, 8), "float32"), harness.dyadic((3, 8, 8), "float32")
        self.options = {"padding_mode": "replicate", "numerics": Numerics("float16")}

    @harness.each_implementation
    def test_gradients_flow_through_a_scanned_history(self, implementation):
        options = self.options | {"implementation": implementation}

        def scanned(x, w):
            def step(history, frame):
                y, history = jaxconv.causal_conv(frame[:, None], w, history=history, **options)
                return history, y[:, 0]

            start = jaxconv.initial_history(x[:, :1], w, **options)
            return lax.scan(step, start, x.swapaxes(0, 1))[1].swapaxes(0, 1)

        g, whole = self.x[::-1], self.options | {"padding": "causal"}
        expected = oracle.conv_gradients(g, self.x, self.w, **whole)
        for backend in harness.backends(implementation):
            with backend:
                y, pull_back = jax.vjp(jax.jit(scanned), self.x, self.w)
                dx, dw = pull_back(g)
            self.assert_values(y, oracle.conv(self.x, self.w, **whole))
            self.assert_values(dx, expected["x"])
            self.assert_values(dw, expected["w"])

    @parameterized.parameters("fast", "exact")
    def test_the_gradient_of_a_given_history(self, accumulate):
        arrays = {"x": self.x, "w": self.w, "history": self.x[::-1, :2]}
        options = {"numerics": Numerics(accumulate=accumulate), "activation": "relu"}
        y, pull_back = jax.vjp(lambda some: jaxconv.causal_conv(**some, **options)[0], arrays)
        expected = oracle.conv_gradients(self.x, **arrays, **options, op="causal_conv")
        self.assert_values(y, oracle.conv(**arrays, **options, op="causal_conv"))
        jax.tree.map(self.assert_values, pull_back(self.x)[0], expected)

    def test_a_donated_history_is_reused(self):
        @functools.partial(jax.jit, donate_argnums=0)
        def step(history, x):
            return jaxconv.causal_conv(x, self.w, history=history)

        history = jaxconv.initial_history(self.x, self.w)
        memory = step.lower(history, self.x[:, :1]).compile().memory_analysis()
        self.assertEqual(memory.alias_size_in_bytes, history.nbytes)
        parts = []
        for time in range(4):
            y, following = step(history, self.x[:, time : time + 1])
            self.assertTrue(history.is_deleted())
            history, parts = following, [*parts, y]
        self.assert_values(jnp.concatenate(parts, 1), oracle.conv(self.x, self.w, padding="causal"))

    @parameterized.parameters(((0, 0),), ((0, None),), ((None, 0),))
    def test_vmap_over_streams(self, axes):
        xs, histories = np.stack([self.x, -self.x]), np.stack([self.x[:, 2:], self.x[:, :2]])
        pairs = zip((xs, histories), axes, strict=True)
        arrays = [each if axis == 0 else each[1] for each, axis in pairs]
        step = jax.vmap(lambda x, history: jaxconv.causal_conv(x, self.w, history=history), axes)
        y, history = step(*arrays)
        self.assert_values(y[1], oracle.conv(np.concatenate([histories[1], xs[1]], 1), self.w))
        self.assert_values(history[1], xs[1, :, 2:])

    def test_the_joined_copy_counts_against_the_workspace_limit(self):
        problem = harness.case(CausalProblem, size=[8, 30], chunks=None)
        x, w = problem.shapes().values()
        options = {"history": jax.ShapeDtypeStruct((1, 2, 30, 8), x.dtype)}
        least = harness.least_workspace(problem, "xla", **options)
        self.assertGreater(least, 10 * 30 * 8 * 4)
        step = jax.jit(functools.partial(jaxconv.causal_conv, workspace_limit=least))
        memory = step.lower(x, w, **options).compile().memory_analysis()
        self.assertLessEqual(memory.temp_size_in_bytes, least)


if __name__ == "__main__":
    absltest.main()
