"""`jax.export` with symbolic sizes, serialised, and run by a process that lacks jaxconv."""

import importlib.util
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import unittest

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax import export

import jaxconv
import jaxconv.nnx
from jaxconv import Norm, Numerics
from jaxconv.spec.contract import build_contract_spec
from jaxconv.sums.loop import Loop

EXACT, SEQUENTIAL = Numerics(accumulate="exact"), Numerics(accumulate="sequential")
STOCHASTIC = Numerics(round_result="bfloat16", rounding="stochastic")
KEY = np.uint32([1, 2])
LINE, IMAGE = (3, 2, 4), (3, 2, 2, 4)
RUN = """
import pickle, sys, jax

with open(sys.argv[1], "rb") as file:
    calls = pickle.load(file)
results = []
for data, arrays in calls:
    y, pullback = jax.vjp(jax.export.deserialize(data).call, *arrays)
    results.append(jax.device_get((y, *pullback(y))))
assert "jaxconv" not in sys.modules
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""
needs_flatbuffers = unittest.skipUnless(
    os.environ.get("CI") or importlib.util.find_spec("flatbuffers"), "needs flatbuffers"
)


def conv(function=jaxconv.conv, **options):
    return lambda x, w: function(x, w, w.ravel()[:4], **options)


def stream(**options):
    def twice(x, w):
        start = jaxconv.initial_history(x, w, **options)
        first, history = jaxconv.causal_conv(x, w, history=start, **options)
        return first + jaxconv.causal_conv(x, w, history=history, **options)[0]

    return twice


def layer(kind, *arguments, **options):
    def call(x, w):
        made = kind(*arguments, **options, rngs=nnx.Rngs(0))
        if hasattr(made, "kernel"):
            made.kernel[...] = w
        return jax.tree.leaves(made(x))[0]

    return call


def contract(subscripts, **options):
    return lambda x, w: jaxconv.contract(subscripts, x, w, **options)


def transposed(**options):
    return conv(jaxconv.conv_transpose, **options)


def rewritten(call):
    return lambda x, w: jaxconv.with_numerics(call)(x, w)


# Each has a function, and the shapes of x and w unless they are "b, n, 2" and LINE.
CASES = {
    "conv": [conv(padding=1, activation="relu")],
    "valid": [conv(dilation=2)],
    "same with a stride": [conv(padding="same", stride=2), "b, n, m, 2", IMAGE],
    "strided": [conv(padding=1, stride=(3, 2)), "b, n, m, 2", IMAGE],
    "3-D": [conv(padding="causal"), "b, n, m, m, 2", (2, *IMAGE)],
    "depthwise": [conv(padding="same", groups=2), "b, n, m, 2", (3, 3, 1, 4)],
    "channels first": [conv(padding=1, layout="channels_first"), "b, 2, n", (4, 2, 3)],
    "reflect": [conv(padding=2, padding_mode="reflect")],
    "circular": [conv(padding="same", stride=2, padding_mode="circular")],
    "im2col sums": [conv(padding=1, stride=2, implementation="im2col")],
    "reference": [conv(padding=1, implementation="reference")],
    "norm": [conv(padding=1, norm=Norm(np.ones(4, "float32")), activation="silu")],
    "stochastic": [conv(padding=1, numerics=STOCHASTIC, key=KEY)],
    "exact": [conv(padding=1, numerics=EXACT)],
    "exact strided": [conv(padding=1, stride=2, numerics=EXACT)],
    "sequential same": [conv(padding="same", stride=2, numerics=SEQUENTIAL)],
    "sequential valid": [conv(numerics=SEQUENTIAL)],
    "sequential reflect": [conv(padding=2, padding_mode="reflect", numerics=SEQUENTIAL)],
    "transposed": [transposed(stride=2, padding=1), "b, n, m, 2", (3, 4, 2, 4)],
    "transposed circular": [transposed(stride=2, padding="same", padding_mode="circular")],
    "transposed sequential": [transposed(stride=2, numerics=SEQUENTIAL)],
    "stream": [stream(padding_mode="replicate")],
    "strided stream": [stream(stride=2), "b, 2*n, 2", LINE],
    "contract": [contract("bnc,tco->bnto")],
    "summed": [contract("bnc,tco->to", numerics=SEQUENTIAL)],
    "window": [contract("b(n+t)c,tco->bno", padding=1)],
    "every": [contract("bnc,tco->bnto", every=5)],
    "im2col": [lambda x, w: jaxconv.im2col(x, 3, stride=2, padding="same") * w[0, 0, 0]],
    "rms_norm": [lambda x, w: jaxconv.rms_norm(x, w[0, :, 0])],
    "round_to": [lambda x, w: jaxconv.round_to(x / 3, "float16", rounding="stochastic", key=KEY)],
    "packed": [lambda x, w: jaxconv.conv(x, jaxconv.pack_weights(w), padding=1)],
    "vmap": [lambda x, w: jax.vmap(lambda w: jaxconv.conv(x, w, padding=1))(w[None])],
    "lax conv": [
        lambda x, w: jaxconv.lax.conv_general_dilated(x, w, (2,), "SAME"),
        "b, 2, n",
        LINE,
    ],
    "lax dot": [lambda x, w: jaxconv.lax.dot_general(x, w, (((2,), (1,)), ((), ())))],
    "Flax Conv": [rewritten(layer(nnx.Conv, 2, 4, 3, 2))],
    "Flax ConvTranspose": [rewritten(layer(nnx.ConvTranspose, 2, 4, 3, 2))],
    "Conv": [layer(jaxconv.nnx.Conv, 2, 4, 3, 2), "b, m, n, 2", LINE],
    "ConvTranspose": [layer(jaxconv.nnx.ConvTranspose, 2, 4, 3, 2)],
    "CausalConv": [layer(jaxconv.nnx.CausalConv, 2, 4, 3)],
    "RMSNorm": [layer(jaxconv.nnx.RMSNorm, 2)],
}


def exported(function, x_shape="b, n, 2", w_shape=LINE):
    shapes = export.symbolic_shape(x_shape), w_shape
    return export.export(jax.jit(function))(*(jax.ShapeDtypeStruct(a, "float32") for a in shapes))


def arrays_for(name, **sizes):
    x_shape, w_shape = CASES[name][1:] or ("b, n, 2", LINE)
    return [harness.dyadic(shape, "float32") for shape in (eval(x_shape, sizes), w_shape)]


def with_gradients(function, *arrays):
    y, pullback = jax.vjp(function, *arrays)
    return y, *pullback(y)


class ExportTest(harness.TracingTestCase):
    def assert_same(self, found, name, arrays):
        expected = jax.jit(with_gradients, static_argnums=0)(CASES[name][0], *arrays)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)

    @parameterized.named_parameters((name, name) for name in CASES)
    @harness.sampled(40)
    def test_results_and_gradients(self, name):
        call = exported(*CASES[name]).call
        # The smallest sizes too, but for the case whose output would then be empty.
        for sizes in [{"b": 2, "n": 6, "m": 5}, {"b": 1, "n": 1, "m": 1}][: 2 - ("valid" in name)]:
            arrays = arrays_for(name, **sizes)
            self.assert_same(jax.jit(with_gradients, static_argnums=0)(call, *arrays), name, arrays)

    @parameterized.parameters(EXACT, SEQUENTIAL)
    @harness.sampled(2)
    def test_a_sum_of_several_chunks_keeps_its_bits(self, numerics):
        function = lambda x, w: jaxconv.contract("k,k", x, x * w, numerics=numerics)  # noqa: E731
        x, w = harness.normal((200_001,)), np.float32(3)
        spec = build_contract_spec("k,k", x, x, numerics=numerics)
        self.assertLess(Loop.of(spec, "cpu").tile["k"], x.size)
        self.assert_bitwise(exported(function, "n", ()).call(x, w), function(x, w))

    @needs_flatbuffers
    def test_in_a_process_without_jaxconv(self):
        names = ["conv", "stream", "Flax ConvTranspose"]
        arrays = [arrays_for(name, b=2, n=7) for name in names]
        data = [exported(*CASES[name]).serialize(vjp_order=1) for name in names]
        folder = self.enter_context(tempfile.TemporaryDirectory())
        path = pathlib.Path(folder, "calls")
        path.write_bytes(pickle.dumps(list(zip(data, arrays, strict=True))))
        subprocess.run([sys.executable, "-c", RUN, path], cwd=folder, check=True)
        for found, name, own in zip(pickle.loads(path.read_bytes()), names, arrays, strict=True):
            self.assert_same(found, name, own)

    @needs_flatbuffers
    def test_packed_weights_and_a_norm_are_serialised(self):
        function = jax.jit(lambda x, w, norm: jaxconv.conv(x, w, norm=norm, implementation="xla"))
        x, w = arrays_for("conv", b=1, n=5)
        arguments = x, jaxconv.pack_weights(w), Norm(jnp.ones(4), eps=0.5, clamp=True)
        loaded = export.deserialize(export.export(function)(*arguments).serialize())
        self.assert_bitwise(loaded.call(*arguments), function(*arguments))

    @parameterized.parameters(
        (conv(workspace_limit=10**6), "workspace_limit=1000000 cannot be kept"),
        (transposed(padding=3), r'constraints=\["n - 4 >= 1"\]'),
        (stream(stride=2), "length n, which stride=2 does not divide"),
        (jaxconv.explain, "symbolic shape"),
    )
    def test_what_needs_known_sizes_is_refused(self, function, message):
        with self.assertRaisesRegex(ValueError, message):
            exported(function)


if __name__ == "__main__":
    absltest.main()
