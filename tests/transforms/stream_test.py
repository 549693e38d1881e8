"""`stream`: the chunks of any function, joined, are its result on the whole signal."""

import functools
import itertools
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import meshes
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax import lax

import jaxconv
from benchmarks import random_streams
from benchmarks.random_streams import streamed
from jaxconv.transforms.streams.run import Run


def integers(*shape, seed=0):
    """Small ones, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype("float32")


X = integers(2, 24, 2)


def conv(x, padding="SAME", taps=3, stride=1, spacing=1, w=None):
    w = integers(taps, x.shape[-1], 2) if w is None else w
    return lax.conv_general_dilated(x, w, [stride], padding, [spacing], None, ("NWC", "WIO", "NWC"))


def pad(x, low, high, mode="constant"):
    return jnp.pad(x, [(0, 0), (low, high), (0, 0)], mode)


def scanned(stream, x, length):
    chunks = x.reshape(len(x), -1, length, x.shape[-1]).swapaxes(0, 1)
    state, ys = lax.scan(stream.step, stream.init(), chunks)
    return jnp.concatenate([*ys, stream.flush(state)], 1)[:, stream.delay :]


def per_frame(x):
    """Time is merged into the batch, with a delay line and a constant on that axis."""
    early, late = (each.reshape(-1, 2) for each in (x, conv(x)))
    return (early * late + jnp.ones(late.shape)).reshape(x.shape)


def in_layers(x):
    return lax.scan(lambda x, w: (x + conv(x, w=w), None), x, integers(3, 3, 2, 2), reverse=True)[0]


def average_inside(x):
    total = functools.partial(lax.reduce_window, init_value=0.0, computation=lax.add)
    window = {"window_dimensions": (1, 2, 1), "window_strides": (1, 1, 1), "padding": "SAME"}
    return total(x, **window) / total(jnp.ones_like(x), **window)


# Each has its delay and its receptive field, worked out by hand.
FUNCTIONS = {
    "identity": (lambda x: x, 0, 1),
    "centred": (lambda x: conv(conv(x), taps=5), 3, 7),
    "causal": (lambda x: conv(conv(x, [(2, 0)]), [(2, 0)], stride=2), 0, 5),
    "valid": (lambda x: conv(x, "VALID"), 2, 3),
    "residual": (lambda x: x + conv(jax.nn.relu(conv(x))), 2, 5),
    "transposed": (lambda x: conv(x, [(2, 2)], taps=4, spacing=2), 1, 2),
    "down and up": (lambda x: x + jnp.repeat(conv(x, stride=2), 2, 1), 2, 3),
    "padded once": (lambda x: conv(conv(pad(x + 1, 4, 0), "VALID") + 1, "VALID"), 0, 5),
    "padded at the end": (lambda x: jaxconv.conv(pad(x, 0, 2), X[:, :2]), 1, 2),
    "chomped": (lambda x: conv(x, [(2, 2)])[:, :-2], 0, 3),
    "replicated": (lambda x: conv(-pad(x, 2, 0, "edge"), "VALID"), 0, 3),
    "reflected": (lambda x: conv(pad(x, 1, 1, "reflect"), "VALID"), 1, 3),
    "reflected causally": (lambda x: conv(pad(x, 2, 0, "reflect"), "VALID"), 2, 3),
    "difference": (lambda x: jnp.diff(x, axis=1), 1, 2),
    "split": (lambda x: jnp.split(x, [3], 1)[1], 3, 1),
    "dynamic_slice": (lambda x: lax.dynamic_slice_in_dim(x, 1, x.shape[1] - 3, 1), 3, 1),
    "patches": (lambda x: conv(x).reshape(2, -1, 8), 1, 6),
    "nearest": (lambda x: jax.image.resize(conv(x), (2, 3 * x.shape[1], 2), "nearest"), 3, 3),
    "nearest after padding": (
        lambda x: jax.image.resize(pad(x, 0, 1, "edge"), (2, 2 * x.shape[1] + 2, 2), "nearest"),
        0,
        1,
    ),
    "per frame": (per_frame, 1, 3),
    "scan over layers": (in_layers, 3, 7),
    "position": (lambda x: conv(x) + jnp.arange(x.shape[1])[:, None], 1, 3),
    "average": (average_inside, 1, 2),
    "embedding": (lambda x: jnp.asarray(integers(5, 3))[x[..., 0].astype(int) + 2], 0, 1),
    "channels": (lambda x: jnp.sort(x @ integers(2, 4), -1).at[..., 0].add(x.max(-1)), 0, 1),
    "take": (lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1), 0, 1),
    "cond": (lambda x: lax.cond(jnp.ones(()) > 0, jnp.abs, jnp.negative, conv(x)), 1, 3),
    "checkpoint": (jax.checkpoint(lambda x: jax.jit(conv)(x)), 1, 3),
    "vmap": (jax.vmap(lambda x: jaxconv.conv(x[None], integers(3, 2, 2), padding=1)[0]), 1, 3),
    "contract": (lambda x: jaxconv.contract("ntc,cd->ntd", x, integers(2, 3)), 0, 1),
    "round_to": (lambda x: jaxconv.round_to(conv(conv(x)), "float8_e5m2"), 2, 5),
    "im2col": (lambda x: jaxconv.im2col(x, (3,), padding=1), 1, 3),
}


class EqualsWholeTest(harness.TracingTestCase):
    @parameterized.parameters(*FUNCTIONS)
    @harness.sampled(6)
    def test_function(self, name):
        f, delay, field = FUNCTIONS[name]
        stream = jaxconv.stream(f, X[:, :4])
        self.assertEqual((stream.delay, stream.receptive_field), (delay, field))
        self.assertIs(type(stream.delay), int)
        least = stream.chunk_multiple
        y = streamed(stream, X, [least] * (8 // least) + [12])
        self.assert_values(y, pad(jax.jit(f)(X), delay, 0))

    @parameterized.product(mode=list(random_streams.MODES), seed=[0, 1, 2, 3])
    @harness.exhaustive
    def test_random_networks_are_bitwise(self, mode, seed):
        if mode == "cpu" and not harness.HAS_CPU_KERNELS:
            self.skipTest("needs the CPU kernels")
        self.assertIsNone(random_streams.failure(seed, random_streams.MODES[mode]))

    def test_the_comparison_sees_a_wrong_beginning(self):
        layers = [random_streams.Layer("two", lambda x: jnp.floor(pad(x[:, 1:], 2, 0)))]
        with mock.patch.object(random_streams, "layers_of", lambda _: layers):
            self.assertIsNone(random_streams.failure(0, lambda f: f))
            with mock.patch.object(Run, "count_before", lambda *_: 0):
                self.assertIn("Seed 0", random_streams.failure(0, lambda f: f))

    @harness.exhaustive
    def test_a_video_encoder_block(self):
        """As HunyuanVideo's: replicated causal padding, a residual, and a stride on every axis."""
        weights = [harness.normal((3, 3, 3, 4, 4), seed=seed, scale=0.1) for seed in range(3)]
        gamma, x = harness.normal((4,)), harness.normal((1, 13, 6, 6, 4))
        options = {"padding_mode": "replicate", "numerics": jaxconv.Numerics(accumulate="exact")}

        def block(x, layer):
            per_frame = {"groups": 2, "axes": (2, 3), "numerics": options["numerics"]}
            hidden = layer(0, jaxconv.group_norm(x, gamma, None, activation="silu", **per_frame))
            return layer(2, layer(1, hidden, residual=x), stride=2)

        def whole(i, x, **more):
            return jaxconv.conv(x, weights[i], padding=["causal", 1, 1], **options, **more)

        def chunked(i, x, **more):
            y, histories[i] = jaxconv.causal_conv(
                x, weights[i], history=histories.get(i), padding=1, **options, **more
            )
            return y

        histories, expected = {}, block(x, whole)
        parts = [block(x[:, a:b], chunked) for a, b in itertools.pairwise([0, 1, 5, 9, 13])]
        self.assertEqual([each.shape[1] for each in parts], [1, 2, 2, 2])
        self.assert_bitwise(np.concatenate(parts, 1), expected)
        stream = jaxconv.stream(functools.partial(block, layer=whole), x[:, :4])
        self.assertEqual((stream.delay, stream.receptive_field, stream.chunk_multiple), (0, 7, 2))
        self.assert_bitwise(streamed(stream, x, [4, 4, 4]), expected)

    def test_a_flax_model(self):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(2, 4, 3, 2, padding="CAUSAL", rngs=rngs),
            nnx.LayerNorm(4, rngs=rngs),
            nnx.gelu,
            nnx.ConvTranspose(4, 2, 4, 2, rngs=rngs),
        )
        stream = jaxconv.stream(model, X[:, :2])
        np.testing.assert_allclose(scanned(stream, X, 8), jax.jit(lambda x: model(x))(X), atol=1e-5)

    def test_pytrees_at_two_rates_and_a_moved_axis(self):
        def f(signals):
            y = conv(signals["audio"], stride=2) * signals["pitch"]
            return y.mT, signals["audio"]

        signals = {"audio": X, "pitch": X[:, :12, :1]}
        stream = jaxconv.stream(f, jax.tree.map(lambda a: a[:, : a.shape[1] // 6], signals))
        self.assertEqual(stream.chunk_multiple, {"audio": 2, "pitch": 1})
        self.assertEqual((stream.delay, stream.output_axis), ((1, 0), (2, 1)))
        state, (y, _) = stream.step(stream.init(), signals)
        self.assert_values(np.concatenate([y, stream.flush(state)[0]], 2)[..., 1:], f(signals)[0])

    def test_the_last_chunk_may_have_any_length(self):
        def f(x):
            return conv(conv(x, [(1, 1)], stride=3))

        stream = jaxconv.stream(f, X[:, :3])
        for length in (1, 8):
            y = streamed(stream, X[:, :length], [3] * (length // 3))
            self.assert_values(y[:, stream.delay :], f(X[:, :length]))

    def test_a_length_that_changes_the_padding_needs_remainder(self):
        f, x = functools.partial(conv, stride=2), X[:, :9]
        with self.assertRaisesRegex(ValueError, "1 more than a multiple of 2.*Pass remainder=1"):
            streamed(jaxconv.stream(f, X[:, :4]), x, [4, 4])
        self.assert_values(streamed(jaxconv.stream(f, X[:, :4], remainder=1), x, [4, 4]), f(x))

    def test_a_last_chunk_does_not_mix_old_and_new_weights(self):
        layer = nnx.Conv(2, 2, 3, 2, padding="CAUSAL", rngs=nnx.Rngs(0))
        stream = jaxconv.stream(layer, X[:, :4])
        layer.kernel[...] += 1
        with self.assertRaisesRegex(ValueError, "weights have changed"):
            stream.flush(stream.init(), X[:, :5])

    def test_a_window_longer_than_the_first_trace(self):
        for f in (
            lambda x: jaxconv.conv(x, integers(2, 2, 2), dilation=5000),
            lambda x: conv(x, "VALID", w=jnp.ones((5001, 2, 2))),
        ):
            self.assertEqual(jaxconv.stream(f, X[:, :4]).delay, 5000)

    def test_strides_that_leave_little_of_the_first_trace(self):
        stream = jaxconv.stream(
            lambda x: pad(x[:, ::512], 20, 0, "reflect")[:, 30:], jnp.ones((1, 512, 1))
        )
        self.assertEqual((stream.delay, stream.min_length), (20, 21 * 512))

    def test_subnormals_and_nans_are_moved_unchanged(self):
        x = np.uint16([[1, 0x8000, 0x7FC1, 2, 3, 4]]).view("bfloat16")
        stream = jaxconv.stream(lambda x: jnp.concatenate([x[:, :1], x[:, 2:]], 1), x[:, :1])
        y = streamed(stream, x, [1] * 6)[:, stream.delay :]
        self.assertEqual(y.view("uint16").tolist(), [[1, 0x7FC1, 2, 3, 4]])

    def test_the_position_does_not_overflow(self):
        f = FUNCTIONS["transposed"][0]
        stream = jaxconv.stream(lambda x: conv(f(x)), X[:, :4])
        state, _ = stream.step(stream.init(), X[:, :4])
        late = state | {"position": jnp.int32(2**31 - 2)}
        for start in (4, 8):
            (state, y), (late, same) = (
                stream.step(s, X[:, start : start + 4]) for s in (state, late)
            )
            self.assert_values(same, y)
        self.assertEqual(late["position"], 2**31 - 1)


def model(w, x):
    hidden = jax.nn.relu(jaxconv.conv(x, w, padding=1, padding_mode="reflect"))
    return jaxconv.conv_transpose(x + hidden, w, stride=2, padding="same")


@harness.sampled(2)
class TransformationsTest(harness.TracingTestCase):
    def setUp(self):
        super().setUp()
        self.w = integers(3, 2, 2)
        self.f = functools.partial(model, self.w)

    def test_gradients_flow_through_the_state(self):
        def in_chunks(w, x):
            return scanned(jaxconv.stream(functools.partial(model, w), x[:, :6]), x, 6)

        found, expected = (
            jax.jit(jax.grad(lambda w, x, f=f: (f(w, x) ** 2).sum(), (0, 1)))(self.w, X)
            for f in (in_chunks, model)
        )
        jax.tree.map(self.assert_values, found, expected)

    def test_the_zeros_before_the_beginning_give_no_nan_gradient(self):
        def whole(arrays, x):
            y = conv(conv(x, taps=5), "VALID", w=arrays["w"])
            return conv(y / jnp.linalg.norm(y, axis=-1, keepdims=True) * arrays["gamma"], "VALID")

        def in_chunks(arrays, x):
            return scanned(jaxconv.stream(functools.partial(whole, arrays), x[:, :6]), x, 6)

        arguments = {"w": self.w, "gamma": jnp.ones(2)}, harness.normal(X.shape)
        found, expected = (
            jax.jit(jax.grad(lambda *a, f=f: f(*a).sum(), (0, 1)))(*arguments)
            for f in (in_chunks, whole)
        )
        close = functools.partial(np.testing.assert_allclose, atol=1e-4, equal_nan=False)
        jax.tree.map(close, found, expected)

    @parameterized.parameters("jvp", "vjp")
    def test_a_custom_derivative_is_kept(self, kind):
        scaled = getattr(jax, f"custom_{kind}")(lambda x, scale: jnp.round(x) * scale)
        if kind == "jvp":
            scaled.defjvp(lambda x, d: (scaled(*x), 3 * d[0] + jnp.ones_like(x[0]) * d[1]))
        else:
            scaled.defvjp(lambda *x: (scaled(*x), x[0]), lambda x, g: (3 * g, (g * x).sum((0, 1))))

        def whole(scale, x):
            return conv(scaled(conv(x), scale))

        def in_chunks(scale, x):
            return scanned(jaxconv.stream(functools.partial(whole, scale), x[:, :6]), x, 6)

        found, expected = (
            jax.jit(jax.grad(lambda *a, f=f: f(*a).sum(), (0, 1)))(jnp.ones(2), X)
            for f in (in_chunks, whole)
        )
        jax.tree.map(self.assert_values, found, expected)

    def test_a_custom_derivative_along_time_is_refused(self):
        f = jax.custom_jvp(lambda x: conv(x))
        f.defjvp(lambda x, d: (f(*x), d[0]))
        stream = jaxconv.stream(f, X[:, :6])
        self.assert_values(scanned(stream, X, 6), f(X))
        with self.assertRaisesRegex(NotImplementedError, "cannot differentiate custom_jvp_call"):
            jax.grad(lambda x: scanned(stream, x, 6).sum())(X)

    def test_vmap_runs_streams_that_began_at_different_times(self):
        stream = jaxconv.stream(self.f, X[:, :4])
        states = stream.init(), stream.step(stream.init(), X[:, :4])[0]
        both = jax.tree.map(lambda *each: jnp.stack(each), *states)
        _, ys = jax.vmap(stream.step, (0, None))(both, X[:, 4:8])
        self.assert_values(ys, [stream.step(state, X[:, 4:8])[1] for state in states])

    def test_the_state_is_donated_and_keeps_its_shapes(self):
        stream = jaxconv.stream(self.f, X[:, :4])
        state, step = stream.init(), jax.jit(stream.step, donate_argnums=0)
        types = jax.tree.map(jax.typeof, state)
        for length in (4, 1):
            old, (state, _) = state, step(state, X[:, :length])
            self.assertTrue(all(each.is_deleted() for each in jax.tree.leaves(old)))
            self.assertEqual(jax.tree.map(jax.typeof, state), types)

    def test_export_with_a_symbolic_batch(self):
        chunk = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 12, 2"), "float32")
        stream = jaxconv.stream(self.f, chunk)
        state, export = jax.eval_shape(stream.init), jax.export.export
        programs = export(jax.jit(stream.step))(state, chunk), export(jax.jit(stream.flush))(state)
        step, flush = (jax.export.deserialize(each.serialize()).call for each in programs)
        state, first = step(jaxconv.stream(self.f, X[:, :12]).init(), X[:, :12])
        state, second = step(state, X[:, 12:])
        self.assert_values(np.hstack([first, second, flush(state)])[:, stream.delay :], self.f(X))

    @parameterized.parameters("automatic", "explicit")
    def test_a_sharded_batch(self, mode):
        with jax.set_mesh(meshes.mesh(mode, (2,))):
            x = jax.device_put(X, jax.P("a"))
            y = jax.jit(lambda x: scanned(jaxconv.stream(self.f, x[:, :12]), x, 12))(x)
        self.assert_values(y, self.f(X))


def attend(x):
    return jax.nn.dot_product_attention(*[x[:, :, None]] * 3)


STOCHASTIC = jaxconv.Numerics(rounding="stochastic", out_dtype="float16")
REFUSED = {
    "mean": (lambda x: x - x.mean(1, keepdims=True), "reduce_sum", "mixes values"),
    "group_norm": (lambda x: jaxconv.group_norm(x, None, None, groups=1), "group_norm", "mixes"),
    "attention": (attend, "dot_general", "mixes values"),
    "scores": (lambda x: x @ x.mT, "dot_general", "as attention does"),
    "cumsum": (lambda x: x.cumsum(1), "cumsum", "mixes values"),
    "reversed": (lambda x: x[:, ::-1], "rev", "mixes values"),
    "fft": (lambda x: jnp.fft.fft(x, axis=1), "fft", "mixes values"),
    "rnn": (
        lambda x: lax.scan(lambda c, x: (c + x, c), x[:, 0], x.swapaxes(0, 1))[1],
        "scan",
        "loop",
    ),
    "circular": (lambda x: jnp.roll(x, 1, 1), "concatenate", "end of the signal before"),
    "less last": (lambda x: x - x[:, -1:], "sub", "end of the signal before"),
    "twice": (lambda x: jnp.concatenate([x, x], 1), "concatenate", "one whole signal after"),
    "halves": (lambda x: x.reshape(2, 2, -1, 2).sum(1), "reshape", "time in order"),
    "half": (lambda x: x[:, : x.shape[1] // 2], "slice", "depends on the length"),
    "over length": (lambda x: x / x.shape[1], "div", "different at each length"),
    "table": (lambda x: x + np.arange(x.shape[1])[:, None], "", "different at each length"),
    "shuffled": (lambda x: x[:, jnp.arange(x.shape[1]) ^ 1], "gather", "not evenly spaced"),
    "qr": (lambda x: jnp.linalg.qr(x)[0], "qr", "no rule"),
    "stochastic": (
        lambda x: jaxconv.conv(x, X[:1, :2], numerics=STOCHASTIC, key=jax.random.key(0)),
        "conv",
        "stochastic rounding",
    ),
}


class ErrorsTest(harness.TracingTestCase):
    @parameterized.parameters(*REFUSED)
    def test_an_operation_is_named_with_its_line(self, name):
        f, primitive, reason = REFUSED[name]
        line = f.__code__.co_firstlineno + (f is attend)
        with self.assertRaisesRegex(ValueError, rf"{primitive} \(at .*_test.py:{line}:.*{reason}"):
            jaxconv.stream(lambda x: -f(conv(x)), X[:, :4])

    def test_a_librarys_layer_is_named(self):
        norm = nnx.GroupNorm(2, 1, rngs=nnx.Rngs(0))
        with self.assertRaisesRegex(ValueError, r"GroupNorm.__call__\), called from .*stream_test"):
            jaxconv.stream(lambda x: norm(x), X[:, :4])
        with self.assertRaisesRegex(ValueError, r"reduce_sum \(at .*GroupNorm.__call__\)\) on"):
            jaxconv.stream(norm, X[:, :4])

    def test_what_no_result_needs_is_ignored(self):
        self.assertEqual(jaxconv.stream(lambda x: [conv(x), x.mean()][0], X[:, :4]).delay, 1)

    @parameterized.parameters(
        ((3, X), TypeError, "f=3 is not callable"),
        ((conv, X, 3), ValueError, r"axis=3 is not an axis .*\(2, 24, 2\)"),
        ((conv, X, "t"), TypeError, "axis='t'"),
        ((conv, X[:, :0]), ValueError, "length 0 on axis=1"),
        ((conv, None), ValueError, "holds no array"),
        ((lambda x: x[:, 0], X), ValueError, "no axis that is time alone"),
        ((lambda x: x.reshape(-1), X), ValueError, "no axis that is time alone"),
        ((lambda x: -x if x.shape[1] % 2 else x, X[:, :1]), ValueError, "other operations"),
        (
            (lambda x: conv(conv(x, stride=2), stride=3), X[:, :1]),
            ValueError,
            "length 1, .* stride of 2; pass one of length 6",
        ),
    )
    def test_arguments(self, arguments, error, message):
        with self.assertRaisesRegex(error, message):
            jaxconv.stream(*arguments)

    def test_a_function_of_one_length_is_explained(self):
        with self.assertRaises(TypeError) as caught:
            jaxconv.stream(lambda x: x.reshape(2, 8), X[:, :4])
        self.assertIn("stream called f on a signal of length 4096", caught.exception.__notes__[-1])

    def test_chunks_and_states(self):
        stream = jaxconv.stream(lambda x: conv(pad(x, 5, 0, "reflect"), stride=2), X[:, :4])
        state = stream.init()
        for arguments, error, message in (
            ((state, X[:, :3]), ValueError, "length 3; pass a multiple of 2.*flush"),
            ((state, X[:1, :4]), ValueError, r"float32\[1, 4, 2\]; pass float32\[2, 4, 2\]"),
            ((state, X[:, :4].astype("float16")), ValueError, "chunk is float16"),
            ((state, [X, X]), TypeError, "as example_chunk was"),
            ((X, X), ValueError, "is not one of this stream's"),
        ):
            with self.assertRaisesRegex(error, message):
                stream.step(*arguments)
        self.assertEqual(stream.min_length, 6)
        with self.assertRaisesRegex(ValueError, "has 4 steps, which is too few.*2 more"):
            stream.flush(state, X[:, :4])


if __name__ == "__main__":
    absltest.main()
