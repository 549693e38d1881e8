"""Runs QLinearConv layers in onnxruntime. It needs onnxruntime and onnx, and no JAX.

Each line of stdin names an archive of one layer, whose result is then saved beside it. An empty
line times the last layer. Without VNNI, onnxruntime by default adds pairs of products in int16,
which saturates. That is turned off unless the argument is "default".
"""

import os
import sys
import time

import numpy as np
import onnx
import onnxruntime

INPUTS = ("x_scale", "x_zero_point", "w", "w_scale", "w_zero_point", "y_scale", "y_zero_point")


def session(layer, mode):
    """Returns a session on channels-last data, which onnxruntime then need not transpose."""
    helper, axes = onnx.helper, list(range(1, layer["x"].ndim - 1))
    names = [name for name in (*INPUTS, "bias") if name in layer]
    attributes = {name: layer[name].tolist() for name in ("strides", "dilations", "pads", "group")}
    nodes = [
        helper.make_node("Transpose", ["x"], ["first"], perm=[0, len(axes) + 1, *axes]),
        helper.make_node("QLinearConv", ["first", *names], ["result"], **attributes),
        helper.make_node("Transpose", ["result"], ["y"], perm=[0, *(a + 1 for a in axes), 1]),
    ]
    element = helper.np_dtype_to_tensor_dtype(layer["x"].dtype)
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("x", element, layer["x"].shape)],
        [helper.make_tensor_value_info("y", element, None)],
        [onnx.numpy_helper.from_array(layer[name], name) for name in names],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    if mode != "default" and layer["x"].dtype == np.uint8:  # It refuses the setting for int8.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def main(mode):
    print(f"onnxruntime {onnxruntime.__version__}", flush=True)
    for line in sys.stdin:
        if path := line.strip():
            layer = dict(np.load(path))
            runner, inputs = session(layer, mode), {"x": layer["x"]}
            np.save(f"{path}.npy", runner.run(None, inputs)[0])
            print(0, flush=True)
            continue
        calls, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 0.05:
            runner.run(None, inputs)
            calls += 1
        time.sleep(0.1)  # Its threads spin after a run, which would slow the next contender.
        print(seconds / calls, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
