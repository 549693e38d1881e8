"""ONNX's own node tests, made by the onnx package and run through the public functions."""

import functools
import importlib
import math
import pathlib
import re
import warnings
from unittest import mock

import harness
import numpy as np
import onnx
from absl.testing import absltest, parameterized
from onnx.backend.test.case import node as node_cases

import jaxconv

PAGE = pathlib.Path(__file__).parents[2] / "docs/conformance.md"
MODULES = """
    cast castlike causal_conv_with_state conv convinteger convtranspose qlinearconv rmsnormalization
    dequantizelinear dynamicquantizelinear matmulinteger qlinearmatmul quantizelinear
"""
CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "CausalConvWithState")
MATMUL = "...ik,...kj->...ij"
EXACT = {"numerics": jaxconv.Numerics(accumulate="exact")}


def window(attributes):
    return {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "layout": "channels_first",
    }


def spans(w, attributes):
    return (np.array(w.shape[2:]) - 1) * attributes.get("dilations", 1) + 1


def split(totals, attributes):
    """Halves each axis's padding. The odd element goes first, except under SAME_UPPER."""
    halves = [(total // 2, total - total // 2) for total in totals.tolist()]
    return halves if attributes.get("auto_pad") == "SAME_UPPER" else [pair[::-1] for pair in halves]


def stated_padding(attributes):
    if attributes.get("auto_pad") == "SAME_UPPER":
        return "same"
    pads = attributes.get("pads", [])
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) or "valid"


def conv(attributes, x, w, bias=None, **options):
    padding = stated_padding(attributes)
    if attributes.get("auto_pad") == "SAME_LOWER":
        last_step = (np.array(x.shape[2:]) - 1) % attributes.get("strides", 1) + 1
        padding = split(np.maximum(spans(w, attributes) - last_step, 0), attributes)
    return [jaxconv.conv(x, w, bias, padding=padding, **window(attributes), **options)]


def conv_transpose(attributes, x, w, bias=None, **options):
    padding, extra = stated_padding(attributes), attributes.get("output_padding", 0)
    sizes, stride = np.array(x.shape[2:]), attributes.get("strides", 1)
    same_differs = padding == "same" and (np.any(extra) or np.any(spans(w, attributes) < stride))
    if same_differs or "output_shape" in attributes or attributes.get("auto_pad") == "SAME_LOWER":
        whole = (sizes - 1) * stride + spans(w, attributes) + extra
        padding = split(whole - attributes.get("output_shape", sizes * stride), attributes)
    options |= window(attributes)
    return [jaxconv.conv_transpose(x, w, bias, padding=padding, output_padding=extra, **options)]


def quantized(values, scale, zero_point, axis, block_size=0):
    """Returns a `Quantized`. ONNX gives one number, a vector along an axis, or blocks."""

    def placed(array):
        if array is None or block_size:
            return array
        return array.reshape([-1 if a == axis % values.ndim else 1 for a in range(values.ndim)])

    has_points = "int" in values.dtype.name  # ONNX lets floats have a zero point of 0.
    points = placed(zero_point) if has_points else None
    return jaxconv.Quantized(values, placed(scale), points, block_size=block_size or None)


def conv_integer(attributes, x, w, x_point=None, w_point=None, **options):
    return conv(
        attributes, quantized(x, None, x_point, 1), quantized(w, None, w_point, 0), **options
    )


def qlinear_conv(attributes, x, x_scale, x_point, w, w_scale, w_point, scale, point, **options):
    x, w = quantized(x, x_scale, x_point, 1), quantized(w, w_scale, w_point, 0)
    return [conv(attributes, x, w, requantize=(point.dtype, scale, point), **options)[0].values]


def matmul_integer(attributes, a, b, a_point=None, b_point=None, **options):
    a, b = quantized(a, None, a_point, -2), quantized(b, None, b_point, -1)
    return [jaxconv.contract(MATMUL, a, b, **options)]


def qlinear_matmul(attributes, a, a_scale, a_point, b, b_scale, b_point, scale, point, **options):
    a, b = quantized(a, a_scale, a_point, -2), quantized(b, b_scale, b_point, -1)
    return [
        jaxconv.contract(MATMUL, a, b, requantize=(point.dtype, scale, point), **options).values
    ]


def quantize_linear(attributes, x, scale, zero_point=None):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(
        attributes.get("output_dtype", onnx.TensorProto.UINT8)
    )
    dtype = dtype if zero_point is None else zero_point.dtype
    q = jaxconv.quantize(
        x,
        dtype,
        axis=attributes.get("axis", 1) if scale.size > 1 else None,
        block_size=attributes.get("block_size"),
        scale=scale,
        zero_point=zero_point if "int" in dtype.name else None,
        saturate=bool(attributes.get("saturate", 1)),
    )
    return [q.values]


def dynamic_quantize_linear(attributes, x):
    q = jaxconv.quantize(x, "uint8")
    return [q.values, q.scale.reshape(()), q.zero_point.reshape(())]


def dequantize_linear(attributes, x, scale, zero_point=None):
    q = quantized(x, scale, zero_point, attributes.get("axis", 1), attributes.get("block_size", 0))
    return [q.dequantize(scale.dtype)]


def causal_conv(attributes, x, w, bias=None, state=None, **options):
    name = attributes.get("activation", "none")
    return jaxconv.causal_conv(
        x,
        w,
        bias,
        history=state,
        dilation=attributes.get("dilation", 1),
        groups=x.shape[1],
        layout="channels_first",
        activation={"none": None, "swish": "silu"}.get(name, name),
        **options,
    )


def rms_norm(attributes, x, scale, **options):
    normalised = x.shape[attributes.get("axis", -1) :]
    rows, gamma = x.reshape(-1, math.prod(normalised)), np.broadcast_to(scale, normalised).ravel()
    y = jaxconv.rms_norm(rows, gamma, eps=attributes.get("epsilon", 1e-5), **options)
    return [np.reshape(y, x.shape)]


def cast(attributes, x):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
    column = x.reshape(1, -1, 1)
    if dtype.name == "float8_e8m0fnu" and attributes.get("round_mode", "up") != "nearest":
        column = jaxconv.round_to(column, dtype, rounding=attributes.get("round_mode", "up"))
    if is_fp8(attributes["to"]):
        saturate = bool(attributes.get("saturate", 1))
        if saturate and dtype.name.endswith("fnuz"):  # ONNX clamps inf, so make it finite first.
            column = jaxconv.round_to(column, x.dtype, saturate=True)
        column = jaxconv.round_to(column, dtype, saturate=saturate)
    return [np.reshape(jaxconv.im2col(column, 1, out_dtype=dtype), x.shape)]


TRANSLATIONS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "ConvInteger": conv_integer,
    "QLinearConv": qlinear_conv,
    "MatMulInteger": matmul_integer,
    "QLinearMatMul": qlinear_matmul,
    "QuantizeLinear": quantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "CausalConvWithState": causal_conv,
    "RMSNormalization": rms_norm,
    "Cast": cast,
}


def is_fp8(element_type):
    return onnx.TensorProto.DataType.Name(element_type).startswith("FLOAT8")


def op_of(case):
    """Returns the operator, if the case is one node that has a translation."""
    graph = case.model.graph
    if len(graph.node) != 1 or (op := graph.node[0].op_type) not in TRANSLATIONS:
        return None
    types = [each.type.tensor_type.elem_type for each in (graph.input[0], graph.output[0])]
    return op if op != "Cast" or any(map(is_fp8, types)) else None


def collect():
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of the overflows that they test.
        return {case.name: case for case in node_cases.collect_testcases() if op_of(case)}


@functools.cache
def cases():
    """Returns the cases. Importing a module makes its own, slowly, so only `MODULES` load."""

    def import_ours(package):
        for module in MODULES.split():
            importlib.import_module(f"{package.__name__}.{module}")

    with mock.patch.object(node_cases, "import_recursive", import_ours):
        return collect()


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run(case, inputs, options):
    (node,) = case.model.graph.node
    names = [each.name for each in case.model.graph.input]
    arrays = dict(zip(names, map(as_array, inputs), strict=True))
    attributes = {
        each.name: each.s.decode() or onnx.helper.get_attribute_value(each)
        for each in node.attribute
    }
    return TRANSLATIONS[node.op_type](attributes, *map(arrays.get, node.input), **options)


def bits(array):
    return np.where(np.isnan(array), -1, array.view(f"u{array.itemsize}").astype(np.int64))


def compare(case, actual, expected):
    np.testing.assert_equal(actual.dtype, expected.dtype, case.name)
    if op_of(case) == "Cast":
        np.testing.assert_array_equal(bits(actual), bits(expected), case.name, strict=True)
    elif "int" in expected.dtype.name or expected.itemsize == 1:
        actual, expected = np.float64(actual), np.float64(expected)
        np.testing.assert_array_equal(actual, expected, case.name, strict=True)
    else:
        np.testing.assert_allclose(
            actual, expected, case.rtol, case.atol, err_msg=case.name, strict=True
        )


def check(case, **options):
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(run(case, inputs, options), outputs, strict=True):
            compare(case, np.asarray(actual), as_array(expected))


def out_of_scope():
    return set(re.findall(r"`(test_\w+)`", PAGE.read_text("utf-8")))


def without_negative_zero(x, to):
    return np.where(abs(x) < 1e-6, abs(x), x), to


class OnnxTest(harness.TestCase):
    def check_op(self, op, every=1, **options):
        """A case is left out only if it is refused. A wrong result always fails."""
        names = set(sorted(name for name, case in cases().items() if op_of(case) == op)[::every])
        for backend in harness.backends("xla"):
            refused = {}
            with backend:
                for name in sorted(names):
                    try:
                        check(cases()[name], **options)
                    except (TypeError, ValueError) as error:
                        refused[name] = error
            self.assertEqual(set(refused), out_of_scope() & names, refused)
            self.assertNotEmpty(names - set(refused))

    @parameterized.parameters(*TRANSLATIONS)
    def test_default_implementation(self, op):
        self.check_op(op)

    @parameterized.parameters(
        *[(op, name) for op in CONVOLUTIONS for name in harness.PURE_JAX if name != "xla"],
        ("RMSNormalization", "reference"),
    )
    @harness.exhaustive
    def test_other_implementations(self, op, implementation):
        self.check_op(op, implementation=implementation)

    @parameterized.parameters(*CONVOLUTIONS)
    @harness.exhaustive
    def test_exact_mode(self, op):
        self.check_op(op, every=6, **EXACT)  # Each takes a second to compile.

    def test_the_docs_name_only_real_cases(self):
        self.assertContainsSubset(out_of_scope(), cases())

    @harness.exhaustive
    def test_no_other_module_has_a_case(self):
        self.assertCountEqual(cases(), collect())

    @parameterized.parameters(
        ("test_convtranspose_dilations", "conv_transpose", lambda x, w, *_: (x, np.flip(w)), {}),
        ("test_causal_conv_with_state_decode_step", "causal_conv", None, {"history": None}),
        ("test_convinteger_with_padding", "conv", None, {"padding_mode": "replicate"}),
        ("test_quantizelinear", "quantize", None, {"rounding": "toward_zero"}),
        ("test_qlinearmatmul_2D_uint8_float32", "contract", None, {"alpha": 1.02}),
        ("test_rms_normalization_3d_axis2_epsilon", "rms_norm", None, {"eps": 1e-8}),
        ("test_cast_FLOAT_to_FLOAT8E4M3FN", "round_to", None, {"saturate": False}),
        ("test_cast_FLOAT_to_FLOAT8E5M2", "round_to", without_negative_zero, {}),
    )
    def test_a_planted_fault_fails(self, name, function, change, wrong_options):
        right = getattr(jaxconv, function)

        def faulty(*arguments, **options):
            return right(*(change(*arguments) if change else arguments), **options | wrong_options)

        check(cases()[name])
        with mock.patch.object(jaxconv, function, faulty), self.assertRaises(AssertionError):
            check(cases()[name])


if __name__ == "__main__":
    absltest.main()
