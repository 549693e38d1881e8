"""`jaxconv.nnx`, and the training example."""

import dataclasses
import inspect

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from fixtures import torch_cases, torch_layers, torch_model, torch_norms
from flax import nnx

import jaxconv
from examples import train
from jaxconv import Numerics
from jaxconv.nnx import (
    CausalConv,
    CausalConvTranspose,
    Conv,
    ConvTranspose,
    RMSNorm,
    load_torch_state_dict,
)
from jaxconv.testing import oracle

AUTO = jax.sharding.AxisType.Auto
STOCHASTIC = Numerics(round_result="float8_e4m3fn", rounding="stochastic")
apply = nnx.jit(lambda layer, *arrays, **named: layer(*arrays, **named))


def dyadic_init(key, shape, dtype):
    """Returns values that depend on the key, give exact sums, and need no compiling."""
    return jnp.asarray(harness.dyadic(shape, dtype, seed=int(jax.random.key_data(key)[1])))


def make(kind, *sizes, seed=0, **options):
    names = ["scale_init"] if kind in (RMSNorm, nnx.RMSNorm) else ["kernel_init", "bias_init"]
    return kind(*sizes, **dict.fromkeys(names, dyadic_init) | {"rngs": nnx.Rngs(seed)} | options)


def data(*shape, seed=0):
    return harness.dyadic(shape, "float32", seed)


def parameters(layer):
    return layer.kernel[...], layer.bias[...]


@jax.jit
def result_and_gradients(layer, x):
    graph, weights, rest = nnx.split(layer, nnx.Param, ...)
    y, pull_back = jax.vjp(lambda weights, x: nnx.merge(graph, weights, rest)(x), weights, x)
    return y, pull_back(harness.dyadic(y.shape, y.dtype))


class FlaxTest(harness.TracingTestCase):
    def compare(self, name, x, *sizes, tolerance=0, **options):
        """Our layer starts from other values, and takes Flax's as a checkpoint."""
        theirs = make(getattr(nnx, name), *sizes, **options)
        ours = make(getattr(jaxconv.nnx, name), *sizes, seed=1, **options)
        self.assertEqual(*(jax.tree.structure(nnx.state(each)) for each in (ours, theirs)))
        nnx.update(ours, nnx.state(theirs))
        results = (jax.tree.leaves(result_and_gradients(each, x)) for each in (ours, theirs))
        for actual, expected in zip(*results, strict=True):
            self.assertEqual((actual.shape, actual.dtype), (expected.shape, expected.dtype))
            actual, expected = np.float64(actual), np.float64(expected)
            np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())

    @parameterized.parameters("Conv", "ConvTranspose", "RMSNorm")
    def test_signatures_begin_with_the_flax_arguments(self, name):
        for method in ("__init__", "__call__"):
            theirs, ours = (
                inspect.signature(getattr(getattr(package, name), method)).parameters.values()
                for package in (nnx, jaxconv.nnx)
            )
            for expected, actual in zip(theirs, list(ours)[: len(theirs)], strict=True):
                self.assertEqual((actual.name, actual.kind), (expected.name, expected.kind))
                if not actual.name.endswith("_init"):
                    self.assertEqual(actual.default, expected.default)

    def test_the_same_rngs_give_the_same_values(self):
        def initial(package):
            rngs = nnx.Rngs(3)
            layers = [
                package.Conv(2, 2, 3, rngs=rngs),
                package.RMSNorm(2, rngs=rngs),
                package.Conv(2, 2, 3, use_bias=False, rngs=rngs),
                package.ConvTranspose(2, 2, 3, rngs=rngs),
                package.Conv(2, 2, 3, bias_init=dyadic_init, rngs=rngs),
            ]
            return jax.tree.leaves(layers)

        for ours, theirs in zip(initial(jaxconv.nnx), initial(nnx), strict=True):
            self.assert_values(ours, theirs)

    @parameterized.parameters(
        {"strides": 2},
        {"strides": 2, "padding": "SAME_LOWER"},
        {"padding": "VALID", "strides": None, "use_bias": False},
        {"padding": "CIRCULAR", "strides": 2, "kernel_dilation": 5},
        {"padding": "REFLECT", "strides": 3},
        {"padding": "CAUSAL", "kernel_dilation": [2], "batch": ()},
        {"padding": 2, "feature_group_count": 2, "batch": (2, 3)},
        {"padding": [(2, -1), 1], "strides": (1, 2), "kernel": (3, 2)},
        {"padding": (2, 0), "kernel": (3, 2), "precision": "highest"},
        {"padding": "REFLECT", "kernel": (2, 1, 3), "batch": ()},
        {"mask": np.arange(96).reshape(4, 4, 6) % 5 > 1},
        {"dtype": jnp.bfloat16, "tolerance": 2**-5},
        {"dtype": jnp.float16, "param_dtype": jnp.bfloat16, "tolerance": 2**-6},
    )
    @harness.sampled(5)
    def test_conv(self, kernel=(4,), batch=(2,), **options):
        self.compare("Conv", data(*batch, *(7, 4, 3)[: len(kernel)], 4), 4, 6, kernel, **options)

    @harness.cross(
        [
            {"strides": 2, "kernel": (5,)},
            {"strides": (4, 1), "kernel": (2, 2), "batch": ()},
            {"strides": (2, 5), "padding": "VALID", "kernel": (3, 2), "use_bias": False},
            {"strides": 2, "padding": [(5, -1)], "kernel_dilation": 2, "batch": (2, 3)},
            {"strides": 3, "padding": 1, "mask": np.arange(36).reshape(4, 3, 3) % 5 > 1},
            {"strides": 2, "padding": "CIRCULAR", "kernel": (5,), "kernel_dilation": 4},
            {"strides": (1, 4), "padding": "CIRCULAR", "kernel": (4, 2)},
        ],
        transpose_kernel=[False, True],
    )
    @harness.sampled(5)
    def test_conv_transpose(self, kernel=(4,), batch=(2,), **options):
        x, features = data(*batch, *(3, 4)[: len(kernel)], 3), 3 if "mask" in options else 2
        self.compare("ConvTranspose", x, 3, features, kernel, **options)

    @parameterized.parameters(
        {},
        {"epsilon": 0.5, "use_scale": False},
        {"reduction_axes": (1,), "feature_axes": -2},
        {"dtype": jnp.bfloat16, "tolerance": 2**-6},
    )
    @harness.sampled(4)
    def test_rms_norm(self, tolerance=1e-6, **options):
        self.compare("RMSNorm", data(2, 5, 5), 5, tolerance=tolerance, **options)

    @parameterized.parameters(
        ("uint8", {}),
        ("bfloat16", {}),
        ("float32", {"dtype": jnp.float8_e4m3fn}),
        ("float32", {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}),
    )
    @harness.sampled(4)
    def test_result_types(self, dtype, options):
        x = jax.ShapeDtypeStruct((1, 5, 2), dtype)
        layers = (make(kind, 2, 2, 3, **options) for kind in (Conv, nnx.Conv))
        self.assertEqual(*(jax.eval_shape(apply, layer, x).dtype for layer in layers))

    @parameterized.parameters(
        {"input_dilation": 2, "padding": [(2, 1)], "feature_group_count": 2},
        {"input_dilation": 3, "padding": 1, "strides": 2},
        {"precision": "tensorfloat32"},
    )
    @harness.sampled(3)
    def test_input_dilation_and_precision(self, **options):
        self.compare("Conv", data(1, 5, 4), 4, 6, 3, **options)

    def test_a_wider_bias_widens_the_result(self):
        def keeps_the_bias(arrays, dtype):
            return arrays[0].astype(dtype), arrays[1].astype(dtype), arrays[2]

        x = data(1, 5, 2)
        for name, options in (
            ("Conv", {"promote_dtype": keeps_the_bias}),
            ("ConvTranspose", {"promote_dtype": keeps_the_bias}),
            ("Conv", {"preferred_element_type": jnp.float16}),
        ):
            ours, theirs = (
                jax.eval_shape(
                    apply, make(getattr(m, name), 2, 2, 3, dtype="bfloat16", **options), x
                )
                for m in (jaxconv.nnx, nnx)
            )
            self.assertEqual((ours.dtype, theirs.dtype), ("float32", "float32"))

    @parameterized.product(
        name=["Conv", "ConvTranspose"],
        change=[("use_bias", False), ("strides", 2), ("kernel_dilation", 2), ("padding", "VALID")],
    )
    @harness.sampled(2)
    def test_options_may_be_set_later(self, name, change):
        ours, theirs = (make(getattr(package, name), 2, 2, 3) for package in (jaxconv.nnx, nnx))
        for layer in (ours, theirs):
            setattr(layer, *change)
        self.assert_values(ours(data(1, 7, 2)), theirs(data(1, 7, 2)))

    @parameterized.parameters(("Conv", "VALID"), ("ConvTranspose", [(0, 0)]))
    def test_empty_results(self, name, padding):
        layers = (make(getattr(m, name), 2, 3, 4, padding=padding) for m in (jaxconv.nnx, nnx))
        self.assertEqual([layer(data(1, 2, 2)).shape for layer in layers], [(1, 0, 3)] * 2)


class OptionsTest(harness.TracingTestCase):
    @parameterized.parameters(
        (Conv, {"padding": "causal", "padding_mode": "replicate"}, {}),
        (CausalConv, {"padding_mode": "replicate"}, {}),
        (ConvTranspose, {"padding": "causal"}, {"padding_convention": "torch"}),
    )
    @harness.sampled(3)
    def test_residual_norm_and_activation_are_fused(self, kind, shared, own):
        function = {
            Conv: jaxconv.conv,
            CausalConv: jaxconv.causal_conv,
            ConvTranspose: jaxconv.conv_transpose,
        }[kind]
        shared = shared | {"activation": "silu", "numerics": Numerics(round_sum="float8_e5m2")}
        layer = make(kind, 2, 4, 3, norm=make(RMSNorm, 4, epsilon=2.0, clamp=True), **shared, **own)
        x, residual, (w, bias) = data(2, 3, 5, 2), data(2, 3, 5, 4), parameters(layer)
        expected = function(
            x.reshape(6, 5, 2),
            w[::-1] if kind is ConvTranspose else w,
            bias,
            residual=residual.reshape(6, 5, 4),
            norm=jaxconv.Norm(layer.norm.scale[...], 2.0, clamp=True),
            return_prenorm=True,
            **shared,
        )
        actual = layer(x, residual=residual, return_prenorm=True)
        for ours, plain in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            self.assert_values(ours, plain.reshape(2, 3, *plain.shape[1:]))

    @parameterized.parameters(
        ({}, {}, [(2, 0), "same"]),
        ({"padding": "REFLECT"}, {"padding_mode": ["zeros", "reflect"]}, [(2, 0), 1]),
        ({"strides": 2, "history_length": 1, "padding": 0}, {"stride": 2}, [(1, 0), 0]),
    )
    @harness.sampled(3)
    def test_streaming_under_scan(self, options, plain, padding):
        layer, x = make(CausalConv, 2, 3, (3, 3), **options), data(6, 5, 2)

        @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        def stream(layer, history, chunk):
            return layer(chunk, history)[::-1]

        history, ys = stream(layer, layer.initial_history(x[:2]), x.reshape(3, 2, 5, 2))
        expected = oracle.conv(x[None], *parameters(layer), padding=padding, **plain)
        self.assert_values(np.concatenate(ys), expected[0])
        self.assert_values(history, x[-padding[0][0] :])

    @parameterized.parameters(False, True)
    @harness.sampled(2)
    def test_a_transposed_stream_equals_the_causal_layer(self, transpose_kernel):
        shared = {"strides": 2, "transpose_kernel": transpose_kernel}
        whole = make(
            ConvTranspose, 2, 3, (4, 3), padding="causal", padding_convention="torch", **shared
        )
        layer, x = make(CausalConvTranspose, 2, 3, (4, 3), **shared), data(6, 5, 2)
        state = {"weight": data(2, 3, 4, 3), "bias": data(3)}
        for each in (whole, layer):
            load_torch_state_dict(each, state)

        @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        def stream(layer, history, chunk):
            return layer(chunk, history)[::-1]

        history, ys = stream(layer, layer.initial_history(x[:2]), x.reshape(3, 2, 5, 2))
        self.assert_values(np.concatenate(ys), whole(x))
        self.assert_values(history, x[-1:])

    def test_segment_ids_have_the_batch_axes(self):
        layer, x = make(CausalConv, 2, 3, 3), data(5, 2)
        y, _ = layer(x, segment_ids=np.int32([0, 0, 1, 1, 1]))
        self.assert_values(y[2:], layer(x[2:])[0])
        with self.assertRaisesRegex(ValueError, r"segment_ids has shape \(1, 5\); pass the batch"):
            layer(x, segment_ids=np.zeros((1, 5), int))

    def test_stochastic_rounding_draws_from_a_stream(self):
        layer, x = make(Conv, 2, 4, 3, numerics=STOCHASTIC), harness.normal((1, 40, 2))
        twin = nnx.clone(layer)
        first, second = apply(layer, x), apply(layer, x)
        self.assertTrue((first != second).any())
        self.assert_values(apply(twin, x), first)

        def plain(numerics, key=None):
            return jaxconv.conv(x, *parameters(layer), padding=1, numerics=numerics, key=key)

        self.assert_values(layer(x, key=jax.random.key(7)), plain(STOCHASTIC, jax.random.key(7)))
        nearest = plain(dataclasses.replace(STOCHASTIC, rounding="nearest"))
        self.assert_values(nnx.view(layer, deterministic=True)(x), nearest)
        layer.eval()
        self.assert_values(layer(x), nearest)
        self.assertEqual(layer.rngs.count[...], 2)
        layer.train()
        self.assertTrue((layer(x) != nearest).any())

    def test_a_rounding_stream_leaves_later_layers_as_they_were(self):
        def later_kernel(numerics):
            rngs = nnx.Rngs(0, rounding=1)
            make(Conv, 2, 2, 3, numerics=numerics, rngs=rngs)
            return make(Conv, 2, 2, 3, rngs=rngs).kernel[...]

        self.assert_values(later_kernel(STOCHASTIC), later_kernel(Numerics()))

    @harness.exhaustive
    def test_a_stack_of_layers_under_vmap_and_scan(self):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def build(rngs):
            return Conv(2, 2, 3, numerics=STOCHASTIC, rngs=rngs)

        stack, x = build(nnx.Rngs(0)), harness.normal((1, 9, 2))
        graph, state = nnx.split(nnx.clone(stack))
        first, second = (
            nnx.merge(graph, jax.tree.map(lambda each, i=i: each[i], state)) for i in range(2)
        )
        side_by_side = nnx.vmap(lambda layer: layer(x))(stack)
        self.assert_values(side_by_side, [first(x), second(x)])
        chain = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        self.assert_values(chain(x, stack), second(first(x)))

    def test_partitioning_and_abstract_layers(self):
        spec, mesh = jax.P(None, None, "model"), jax.make_mesh((1,), ("model",), (AUTO,))
        kernel_init = nnx.with_partitioning(nnx.initializers.ones, tuple(spec))
        weight, x = data(4, 2, 3), data(1, 5, 2)

        def build():
            return Conv(2, 4, 3, use_bias=False, kernel_init=kernel_init, rngs=nnx.Rngs(0))

        with jax.set_mesh(mesh):
            for layer in (build(), nnx.eval_shape(build)):
                load_torch_state_dict(layer, {"weight": weight})
                self.assertEqual(layer.kernel[...].sharding.spec, spec)
                self.assert_values(apply(layer, x), oracle.conv(x, weight.T, padding=1))

    @harness.exhaustive
    def test_out_sharding(self):
        layer, spec = make(Conv, 2, 4, 3), jax.P("data", None, None)
        with jax.set_mesh(jax.make_mesh((1,), ("data",))):
            self.assertEqual(layer(data(2, 5, 2), out_sharding=spec).sharding.spec, spec)


class RefusalsTest(parameterized.TestCase):
    @parameterized.parameters(
        (Conv, {"conv_general_dilated": print}, NotImplementedError, "conv_general_dilated="),
        (Conv, {"kernel_size": ()}, ValueError, "kernel_size=.* no axes"),
        (Conv, {"strides": (1, 2)}, ValueError, r"strides=\(1, 2\) has 2 entries"),
        (Conv, {"feature_group_count": 4}, ValueError, "feature_group_count=4 does not divide"),
        (Conv, {"mask": np.ones(3)}, ValueError, r"mask has shape \(3,\).*\(3, 4, 2\)"),
        (Conv, {"padding": "FULL"}, ValueError, "padding='FULL' is unknown"),
        (Conv, {"padding": "REFLECT", "padding_mode": "circular"}, ValueError, "sets the mode"),
        (Conv, {"activation": nnx.relu}, TypeError, "activation=.* is not a name"),
        (
            Conv,
            {"preferred_element_type": "float32", "numerics": Numerics(out_dtype="float16")},
            ValueError,
            "contradicts",
        ),
        (CausalConv, {"padding": "CIRCULAR"}, ValueError, "axes after the first"),
        (ConvTranspose, {"padding": "CAUSAL"}, ValueError, "padding='CAUSAL' has no meaning"),
        (ConvTranspose, {"padding": ["same"]}, ValueError, "padding_convention='flax'"),
        (ConvTranspose, {"padding_convention": "torch"}, ValueError, "default is padding=0"),
        (ConvTranspose, {"padding": "CIRCULAR", "output_padding": 1}, ValueError, "one period"),
    )
    def test_convolution_arguments(self, kind, options, error, message):
        with self.assertRaisesRegex(error, message):
            make(kind, 4, 2, **{"kernel_size": 3} | options)

    @parameterized.parameters(
        ({"axis_name": "batch"}, {}, "axis_name='batch'"),
        ({"axis_index_groups": [[0]]}, {}, "axis_index_groups="),
        ({"reduction_axes": (0, 1)}, {}, r"reduction_axes=\(0, 1\) is not one axis"),
        ({"reduction_axes": 0}, {}, "different axes"),
        ({}, {"mask": np.ones(2, bool)}, "mask is given"),
    )
    def test_norm_arguments(self, options, call, message):
        with self.assertRaisesRegex(NotImplementedError, message):
            make(RMSNorm, 2, **options)(data(2, 2), **call)

    @parameterized.parameters(
        (nnx.RMSNorm, 2, {}, "pass jaxconv.nnx.RMSNorm"),
        (RMSNorm, 3, {}, "num_features=3"),
        (RMSNorm, 2, {"activation": "silu"}, "norm has activation='silu'"),
        (RMSNorm, 2, {"dtype": "float16"}, "norm has dtype='float16'"),
    )
    def test_norms_that_cannot_be_fused(self, kind, features, options, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            make(Conv, 4, 2, 3, norm=make(kind, features, **options))

    def test_stochastic_rounding_with_no_stream(self):
        with self.assertRaisesRegex(ValueError, r"\['params'\].*rounding=seed"):
            make(Conv, 4, 2, 3, numerics=STOCHASTIC, rngs=nnx.Rngs(params=0))

    @parameterized.parameters(
        ({}, (1, 4, 5), {}, r"inputs has shape \(1, 4, 5\).*in_features=4 last"),
        ({}, (4,), {}, r"inputs has shape \(4,\)"),
        ({}, (2, 3, 5, 4), {"residual": data(3, 2, 5, 2)}, r"residual has shape.*\(2, 3\)"),
        ({"workspace_limit": 0}, (1, 5, 4), {}, "workspace_limit=0"),
        ({"implementation": "cudnn"}, (1, 5, 4), {}, "implementation='cudnn'"),
    )
    def test_calls(self, options, shape, call, message):
        with self.assertRaisesRegex(ValueError, message):
            make(Conv, 4, 2, 3, **options)(data(*shape), **call)


class Block(nnx.Module):
    def __init__(self, dilation):
        options = {"kernel_dilation": dilation, "feature_group_count": 2, "activation": "silu"}
        self.conv = make(Conv, 4, 4, 3, norm=make(RMSNorm, 4, epsilon=1e-3), **options)

    def __call__(self, x):
        return self.conv(x, residual=x)


class Model(nnx.Module):
    """The model in `fixtures/torch_model.py`."""

    def __init__(self):
        options = {"padding": 2, "output_padding": 1, "feature_group_count": 2}
        self.blocks = nnx.List([Block(1), Block(2)])
        self.head = nnx.Sequential(
            make(ConvTranspose, 4, 6, 5, 2, padding_convention="torch", **options),
            nnx.relu,
            make(Conv, 6, 2, 3, padding=0, use_bias=False),
        )

    def __call__(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


@dataclasses.dataclass
class Tensor:
    """A fake PyTorch tensor, which NumPy cannot read if it needs gradients or is bfloat16."""

    values: np.ndarray
    requires_grad: bool = True

    def detach(self):
        return Tensor(self.values, False)

    def cpu(self):
        return self

    def float(self):
        return Tensor(np.float32(self.values), self.requires_grad)

    def is_floating_point(self):
        return True

    def element_size(self):
        return self.values.itemsize

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.values.dtype == "bfloat16":
            raise TypeError("NumPy cannot read this tensor.")
        return self.values


class TorchTest(harness.TracingTestCase):
    def check_layer(self, kind, recorded, options, **more):
        names = {
            "stride": "strides",
            "dilation": "kernel_dilation",
            "groups": "feature_group_count",
        }
        options = {"padding": 0} | {names.get(name, name): each for name, each in options.items()}
        sizes = recorded["x"].shape[1], recorded["y"].shape[1], recorded["w"].shape[2:]
        layer = make(kind, *sizes, **options, **more)
        load_torch_state_dict(layer, {"weight": recorded["w"], "bias": recorded["bias"]})
        y = apply(layer, np.moveaxis(recorded["x"], 1, -1))
        np.testing.assert_allclose(np.moveaxis(y, -1, 1), recorded["y"], rtol=1e-5, atol=2e-5)

    @parameterized.parameters(*torch_cases.CASES)
    @harness.sampled(3)
    def test_conv(self, name):
        options = torch_cases.CASES[name]["options"]
        self.check_layer(Conv, harness.recorded(torch_cases, name), options)

    @parameterized.product(name=list(torch_layers.TRANSPOSED), transpose_kernel=[False, True])
    @harness.sampled(4)
    def test_conv_transpose(self, name, transpose_kernel):
        self.check_layer(
            ConvTranspose,
            harness.recorded(torch_layers, name),
            torch_layers.TRANSPOSED[name]["options"],
            padding_convention="torch",
            transpose_kernel=transpose_kernel,
        )

    @parameterized.parameters(*torch_layers.NORMS)
    def test_rms_norm(self, name):
        recorded, options = harness.recorded(torch_layers, name), torch_layers.NORMS[name]
        layer = make(RMSNorm, 40, epsilon=options["eps"], clamp=options["clamp"], activation="silu")
        load_torch_state_dict(layer, {"weight": recorded["gamma"]})
        np.testing.assert_allclose(layer(recorded["x"]), recorded["y"], rtol=1e-5, atol=1e-6)

    def test_a_nested_model(self):
        state, call = (harness.recorded(torch_model, name) for name in ("state", "call"))
        halves = {name: each.astype("bfloat16") for name, each in state.items()}
        for state_dict in (state, halves, {name: Tensor(each) for name, each in halves.items()}):
            model = Model()
            load_torch_state_dict(model, state_dict)
            self.assertEqual(model.blocks[0].conv.kernel.dtype, np.float32)
            np.testing.assert_allclose(apply(model, call["x"].mT).mT, call["y"], 1e-5, 2e-5)

    def test_weight_norm_and_flax_s_norms(self):
        state, call = (harness.recorded(torch_norms, name) for name in ("state", "call"))
        options = {"epsilon": 1e-5, "rngs": nnx.Rngs(0)}
        model = nnx.Sequential(
            make(Conv, 3, 4, 3),
            nnx.GroupNorm(4, 2, **options),
            make(Conv, 4, 4, 3),
            nnx.BatchNorm(4, use_running_average=True, **options),
            make(ConvTranspose, 4, 2, 2, strides=2, padding="VALID"),
            nnx.InstanceNorm(2, **options),
        )
        load_torch_state_dict(model, state)
        np.testing.assert_allclose(apply(model, call["x"].mT).mT, call["y"], atol=1e-4)
        with self.assertRaisesRegex(ValueError, r"magnitude is \(3, 1, 1\) and its direction"):
            load_torch_state_dict(model, state | {"0.weight_g": state["0.weight_g"][:3]})

    def test_every_problem_is_named_and_nothing_is_loaded(self):
        model, state = Model(), harness.recorded(torch_model, "state")
        model.linear = make(nnx.Linear, 2, 2, use_bias=False)
        before = jax.tree.leaves(model)
        state["blocks.0.conv.norm.gamma"] = state.pop("blocks.0.conv.norm.weight")
        state["head.2.weight"] = state["head.2.weight"].T
        state["head.0.bias"] = np.zeros(6, np.uint16)
        with self.assertRaises(ValueError) as caught:
            load_torch_state_dict(model, state, skip="hea")
        _, *problems = str(caught.exception).splitlines()
        expected = [
            "skip has 'hea', which matches nothing",
            "'blocks.0.conv.norm.weight' is missing (is it 'blocks.0.conv.norm.gamma'?)",
            "'head.0.bias' cannot be used: it has dtype uint16",
            "'head.2.weight' cannot be used: it has shape (3, 6, 2), but the layer takes (2, 6, 3)",
            "'linear.kernel' is not in a jaxconv layer",
            "'blocks.0.conv.norm.gamma' has no place in the model",
        ]
        for words, problem in zip(expected, problems, strict=True):
            self.assertIn(words, problem)
        for old, new in zip(before, jax.tree.leaves(model), strict=True):
            self.assertIs(new, old)

    def test_skipped_paths_are_left_alone(self):
        model, state = Model(), harness.recorded(torch_model, "state")
        model.linear = make(nnx.Linear, 2, 2)
        before = model.blocks[1].conv.bias[...]
        state |= {"linear.weight": data(2, 2), "steps": 7}
        load_torch_state_dict(model, state, skip=["linear", "steps", "blocks.1"])
        self.assert_values(model.blocks[0].conv.bias[...], state["blocks.0.conv.bias"])
        self.assert_values(model.blocks[1].conv.bias[...], before)


class TrainTest(harness.TestCase):
    @parameterized.parameters(*train.RUNS)
    @harness.exhaustive
    def test_the_loss_falls(self, name):
        model, losses = train.train(train.RUNS[name], steps=40)
        self.assertGreater(losses[0], train.NOISE**2)
        self.assertLess(losses[-10:].mean(), train.NOISE**2 / 4)
        noisy, _ = train.waves(np.random.default_rng(1))
        y, again = (np.asarray(apply(model.down, noisy)) for _ in range(2))
        self.assertEqual(y.dtype, "bfloat16")
        self.assertEqual((y.astype(train.FP8).astype(y.dtype) == y).all(), name == "fp8")
        self.assertEqual((y != again).any(), name == "fp8")


if __name__ == "__main__":
    absltest.main()
