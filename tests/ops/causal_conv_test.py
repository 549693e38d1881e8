"""The causal convolutions: any chunking of a stream is the convolution of the whole clip."""

import dataclasses
import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import meshes
import native
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv import Numerics
from jaxconv.check.problems import CausalProblem, CausalTransposedProblem
from jaxconv.testing import error_bound, oracle


def streamed(x, w, chunks, op=jaxconv.causal_conv, **options):
    history, parts = None, []
    for start, stop in itertools.pairwise(itertools.accumulate(chunks, initial=0)):
        y, history = op(x[:, start:stop], w, history=history, **options)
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
    @harness.sampled(12)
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
class AnyLengthTest(harness.TracingTestCase):
    def test_a_video_is_fed_one_frame_and_then_four(self):
        x, w = np.arange(1, 10, dtype="float32").reshape(1, 9, 1), np.ones((3, 1, 1), "float32")
        first, history = jaxconv.causal_conv(x[:, :1], w, stride=2)
        second, following = jaxconv.causal_conv(x[:, 1:5], w, history=history, stride=2)
        self.assert_values(np.hstack([first, second]).ravel(), [1, 6, 12])
        self.assertEqual((history.ravel().tolist(), following.ravel().tolist()), ([1], [5]))

    @parameterized.parameters(
        (3, 2, None, "replicate"), (4, 2, 2, "zeros"), (1, 3, None, "zeros"), (2, 4, 0, "zeros")
    )
    def test_chunks_that_the_stride_does_not_divide(self, taps, stride, length, mode):
        x, w = harness.dyadic((2, 11, 2), "float32"), harness.dyadic((taps, 2, 3), "float32")
        options = {"stride": stride, "padding_mode": mode}
        whole = oracle.conv(x, w, padding=(taps - 1 if length is None else length, 0), **options)
        for chunks in ([1] * 11, [1, 0, 5, 5]):
            self.assert_values(streamed(x, w, chunks, history_length=length, **options), whole)

    @harness.cross(
        [
            {"size": [9, 3], "chunks": [1, 4, 1, 3], "stride": 2, "residual": True},
            {"size": [7], "chunks": [2, 2, 3], "stride": 3, "kernel": 1, "history": True},
        ],
        implementation=harness.ALL_BUT_PALLAS[2:],
    )
    def test_as_sweep_cases(self, implementation, **fields):
        checks = ["forward", "whole", *["gradients"] * ("history" not in fields)]
        case = harness.case(CausalProblem, **fields, checks=checks, patterns=["dyadic"])
        self.check(case, implementation)

    def test_a_chunk_with_no_output_has_a_plan_and_a_gradient(self):
        x, w, history = jnp.ones((1, 1, 2)), jnp.ones((3, 2, 2)), jnp.ones((1, 1, 2))
        options = {"history": history, "stride": 2}
        explanation = jaxconv.explain(x, w, **options, op="causal_conv")
        self.assertEqual((explanation.out_shape, explanation.flops), ((1, 0, 2), 0))
        gradient = jax.grad(lambda x: sum(map(jnp.sum, jaxconv.causal_conv(x, w, **options))))(x)
        self.assert_values(gradient, x)


@harness.sampled(3)
class TransposedTest(harness.TestCase):
    def test_by_hand(self):
        x, w = np.float32([1, 10, 100]).reshape(1, 3, 1), np.float32([1, 2, 3]).reshape(3, 1, 1)
        y = streamed(x, w, [1, 0, 2], jaxconv.causal_conv_transpose, stride=2)
        self.assert_values(y.ravel(), [1, 2, 13, 20, 130, 200])
        start = jaxconv.initial_history(x, w, stride=2, op="causal_conv_transpose")
        self.assert_values(start, np.zeros((1, 1, 1)))

    @harness.cross(
        [
            {"size": [7], "chunks": [1, 4, 2], "kernel": 8, "stride": 4, "bias": True},
            {"size": [6], "chunks": [1, 5], "stride": 2, "dilation": 3, "groups": 2},
            {"size": [4, 3], "chunks": [3, 1], "stride": [1, 2], "layout": "channels_first"},
            {"size": [3, 2], "chunks": [2, 1], "stride": [4, 2], "output_padding": 1},
        ],
        implementation=harness.ALL_BUT_PALLAS[2:],
    )
    def test_the_chunks_equal_conv_transpose(self, implementation, **fields):
        checks = ["forward", "gradients", "whole"]
        case = harness.case(CausalTransposedProblem, **fields, residual=True, checks=checks)
        self.check(dataclasses.replace(case, patterns=["normal"]), implementation)
        arrays = case.make_arrays("dyadic")
        others = [fields.get("output_padding", 0)] * (len(fields["size"]) - 1)
        options = case.arguments(arrays) | {"padding": "causal", "output_padding": [0, *others]}
        whole = oracle.conv(**options, op="conv_transpose")
        self.assert_values(case.function(implementation)(arrays), whole)

    @parameterized.parameters(("exact", "xla"), ("h100", "xla"), ("fast", "pallas"))
    def test_other_sums_with_a_given_history(self, accumulate, implementation):
        fields = {"size": [3], "chunks": [1, 2], "kernel": 5, "stride": 2, "history": True}
        fields |= {"dtype": "bfloat16", "numerics": {"accumulate": accumulate}}
        case = harness.case(CausalTransposedProblem, **fields, checks=["forward", "whole"])
        self.check(dataclasses.replace(case, patterns=["normal"]), implementation)


IDS = np.int32([[0, 0, 0, 0, 1, 1, 0, 0, 0, 0], [7, 7, 5, 5, 5, 5, 5, 5, 2, 2]])


def each_segment(x, w, **options):
    """Convolves each run of equal ids on its own."""
    items = (
        np.split(item[None], 1 + np.flatnonzero(np.diff(ids)), 1)
        for item, ids in zip(x, IDS, strict=True)
    )
    return np.vstack([np.hstack([oracle.conv(a, w, **options) for a in each]) for each in items])


@harness.sampled(2)
class SegmentsTest(harness.TracingTestCase):
    def setUp(self):
        super().setUp()
        self.x, self.w = harness.dyadic((2, 10, 2), "float32"), harness.dyadic((3, 2, 2), "float32")

    @parameterized.parameters(
        {},
        {"padding_mode": "replicate", "dilation": 2},
        {"stride": 2, "activation": "relu", "numerics": Numerics(accumulate="exact")},
    )
    def test_each_segment_is_a_stream_of_its_own(self, **options):
        expected = each_segment(self.x, self.w, padding="causal", **options)
        options |= {"segment_ids": IDS}
        self.assert_values(oracle.conv(self.x, self.w, **options, op="causal_conv"), expected)
        y, pull_back = jax.vjp(lambda *a: jaxconv.causal_conv(*a, **options)[0], self.x, self.w)
        self.assert_values(y, expected)
        gradients = oracle.conv_gradients(y, self.x, self.w, **options, op="causal_conv")
        jax.tree.map(self.assert_values, pull_back(y), (gradients["x"], gradients["w"]))

    @parameterized.parameters(("zeros", 1), ("replicate", 2))
    def test_segments_run_across_chunks(self, mode, stride):
        history, parts, options = None, [], {"padding_mode": mode, "stride": stride}
        for start, stop in itertools.pairwise([0, 4, 5, 7, 8, 10]):
            ids, x = IDS[:, max(start - 1, 0) : stop], self.x[:, start:stop].mT
            more = {"history": history, "segment_ids": ids, "layout": "channels_first"}
            y, history = jaxconv.causal_conv(x, self.w.T, **options, **more)
            parts.append(y.mT)
        self.assert_values(
            np.hstack(parts), each_segment(self.x, self.w, padding="causal", **options)
        )

    def test_a_nan_stays_in_its_segment_and_a_subnormal_is_kept(self):
        x = np.uint16([0x7FC0, 1, 2]).view("bfloat16").reshape(1, 3, 1)
        options = {"segment_ids": [[0, 1, 1]], "numerics": Numerics(accumulate="exact")}
        y, history = jaxconv.causal_conv(x, np.ones((4, 1, 1), "bfloat16"), **options)
        self.assertEqual(np.asarray(y).view("uint16").ravel().tolist()[1:], [1, 3])
        self.assertEqual(np.asarray(history).view("uint16").ravel().tolist(), [0, 1, 2])

    def test_the_copies_count_against_the_workspace_limit(self):
        x, w = jax.ShapeDtypeStruct((2, 500, 32), "float32"), jnp.ones((4, 32, 32))
        options = {
            "segment_ids": jnp.arange(1000).reshape(2, -1) // 99,
            "workspace_limit": 1_400_000,
        }
        call = jax.jit(lambda x: jaxconv.causal_conv(x, w, **options))
        self.assertBetween(call.lower(x).compile().memory_analysis().temp_size_in_bytes, 5e5, 1.4e6)


@harness.needs_cpu_kernels
@harness.sampled(2)
class DecodeTest(harness.TestCase):
    """One frame at a time through a depthwise layer."""

    @parameterized.parameters(
        {"batch": 3, "in_channels": 37, "out_channels": 37, "groups": 37, "activation": "silu"},
        {"groups": 8, "layout": "channels_first", "dilation": 2, "residual": True},
        {"groups": 8, "dtype": "bfloat16", "norm": True, "kernel": 4},
    )
    def test_it_has_the_bits_of_the_whole_call(self, **fields):
        fields |= {"size": [6], "chunks": [1] * 6, "bias": True, "patterns": ["normal"]}
        problem = harness.case(CausalProblem, **fields, checks=["forward", "whole"])
        with native.outside_xla(lambda: native.Pool(2)):  # Each buffer is against a guard page.
            self.check(problem, "cpu")

    @parameterized.parameters(((29, 3, 4000), "channels_last"), ((13, 9000, 3), "channels_first"))
    def test_the_history_is_updated_in_place(self, shape, layout):
        axis = shape.index(3)
        frames = np.random.default_rng(0).integers(0, 2**16, (*shape[:axis], 4, *shape[axis + 1 :]))
        before, x = np.split(frames.astype("uint16").view("bfloat16"), [3], axis)
        w = np.ones((4, 1, max(shape)), "bfloat16").transpose((0, 1, 2) if axis == 1 else (2, 1, 0))

        def step(history, x):
            return jaxconv.causal_conv(x, w, history=history, groups=max(shape), layout=layout)[
                ::-1
            ]

        compiled = jax.jit(step, donate_argnums=0).lower(before, x).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, before.nbytes // 2)
        self.assertNotIn(" copy(", compiled.as_text())
        kept = jnp.array(before)
        expected = np.delete(frames, 0, axis)
        self.assert_values(np.asarray(jax.jit(step)(kept, x)[0]).view("uint16"), expected)
        self.assertEqual(np.asarray(kept).tobytes(), before.tobytes())
        address = (donated := jnp.copy(kept)).unsafe_buffer_pointer()
        following, _ = compiled(donated, x)
        self.assertEqual(following.unsafe_buffer_pointer(), address)
        self.assert_values(np.asarray(following).view("uint16"), expected)

    def test_transformations(self):
        history, x, w = (
            harness.dyadic(each, "float32") for each in ((2, 2, 4), (2, 1, 4), (3, 1, 4))
        )
        expected = np.hstack([history[:, 1:], x])

        def following(history, x):
            return jaxconv.causal_conv(x, w, history=history, groups=4)[1]

        self.assert_values(jax.vmap(following, (None, 0))(history, x[None])[0], expected)
        self.assert_values(jax.jvp(following, (history, x), (history, x))[1], expected)
        self.assert_values(jax.linear_transpose(following, history, x)(history)[1], history[:, 1:])
        self.assert_values(
            jax.export.export(jax.jit(following))(history, x).call(history, x), expected
        )
        for mode in ("automatic", "explicit"):
            with jax.set_mesh(meshes.mesh(mode, (2, 2))):
                split = jax.device_put((history, x), jax.P("a"))
                self.assert_values(jax.jit(following)(*split), expected)
        split = jax.device_put(
            (history, x), jax.NamedSharding(meshes.mesh("automatic"), jax.P("a"))
        )
        self.assert_values(jax.jit(following)(*split), expected)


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
