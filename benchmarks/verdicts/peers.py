"""Computes cases with PyTorch or onnxruntime, in a Python of their own, and saves the outputs.

`false_alarms` runs this. It needs torch, onnx, onnxruntime and ml_dtypes, but not jaxconv.
"""

import argparse
import math
import pathlib

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.verdicts import cases, outputs
from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.formats import FRACTION_BITS

_Arrays = dict[str, np.ndarray]
_PROBED_ELEMENTS = 100  # A further rounding changes about a quarter of the elements.


def run_torch(case: Case, arrays: _Arrays, dtype: str) -> np.ndarray:
    """Returns the case's pass, computed in `dtype`."""
    tensors = {
        name: torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype))
        for name, array in arrays.items()
    }
    if case.gradient:
        tensors[case.gradient].requires_grad_()
    if case.op == "matmul":
        y = tensors["x"] @ tensors["w"]
    else:
        name = "conv_transpose2d" if case.op == "conv_transpose" else case.op
        conv = getattr(torch.nn.functional, name)
        y = conv(tensors["x"], tensors["w"], tensors.get("bias"), **case.geometry)
    if case.gradient:
        (y,) = torch.autograd.grad(y, tensors[case.gradient], tensors["dy"])
    return y.double().numpy().astype(dtype)


def run_onnxruntime(case: Case, arrays: _Arrays, dtype: str) -> np.ndarray:
    """Returns the case's forward pass, from a model of one node."""
    op = {"matmul": "MatMul", "conv_transpose": "ConvTranspose"}.get(case.op, "Conv")
    attributes, rank = {}, len(case.x_shape) - 2
    if op != "MatMul":
        attributes = {
            "strides": [case.stride] * rank,
            "pads": [case.padding] * 2 * rank,
            "dilations": [case.dilation] * rank,
            "group": case.groups,
        }
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, list(arrays), ["y"], **attributes)],
        case.name,
        [onnx.helper.make_tensor_value_info("x", element, case.x_shape)],
        [onnx.helper.make_tensor_value_info("y", element, case.y_shape)],
        # Constant weights get the packed kernels that a real model would.
        [onnx.numpy_helper.from_array(arrays[name], name) for name in arrays if name != "x"],
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(["y"], {"x": arrays["x"]})[0]


_RUN = {"PyTorch": run_torch, "onnxruntime": run_onnxruntime}


def _probe_arrays(case: Case, rng: np.random.Generator) -> _Arrays:
    """Returns dyadic inputs with as many bits as leave every float32 partial sum exact."""
    factors = 1 if case.gradient == "bias" else 2
    bits = min(FRACTION_BITS[case.dtype] + 1, int(24 - math.log2(case.terms + 1)) // factors)
    return {
        name: (rng.integers(-(2**bits), 2**bits, shape, np.int16) / 2**bits).astype(case.dtype)
        for name, shape in case.shapes.items()
    }


def find_rounding(case: Case, size: int) -> str:
    """Returns where the peer rounds to half precision, for an output of `size` elements.

    On data whose float32 sums are exact, a kernel that keeps its sums in float32 gives the float64
    result rounded once. So the answer needs no tolerance, and does not depend on `verify`.
    """
    if case.dtype == "float32":
        return outputs.ONCE
    rng, fitting = np.random.default_rng(case.seed), [outputs.ONCE, outputs.BEFORE_BIAS]
    for _ in range(math.ceil(_PROBED_ELEMENTS / size)):
        arrays = _probe_arrays(case, rng)
        exact = run_torch(case, arrays, "float64")
        results = {outputs.ONCE: exact}
        if case.has_bias and not case.gradient:
            bias = arrays["bias"].astype(np.float64).reshape(-1, *[1] * (exact.ndim - 2))
            sums = (exact - bias).astype(case.dtype)
            results[outputs.BEFORE_BIAS] = sums.astype(np.float64) + bias
        y = _RUN[case.source](case, arrays, case.dtype)
        fitting = [
            name
            for name in fitting
            if name in results and np.array_equal(y, results[name].astype(case.dtype))
        ]
        if not fitting:
            return outputs.PARTIAL_SUMS
    return fitting[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=cases.PEERS)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("names", nargs="+", help="the cases to compute")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # The order of a sum can depend on the count of threads.
    for case in cases.make_cases(args.peer, args.seed):
        if case.name in args.names:
            arrays = cases.make_arrays(case)
            y, exact = _RUN[args.peer](case, arrays, case.dtype), run_torch(case, arrays, "float64")
            output = outputs.Output(y, exact, find_rounding(case, y.size))
            outputs.save(args.folder, case, arrays, output)


if __name__ == "__main__":
    main()
