"""Runs ggml's `ggml_conv_1d` on one item and on two, and saves each call for `jaxconv verify`.

pip install ggml-python==0.0.45 && python examples/ggml_conv1d.py FOLDER
"""

import pathlib
import sys

import ggml
import ggml.utils
import numpy as np


def ggml_conv_1d(x: np.ndarray, w: np.ndarray, padding: int) -> np.ndarray:
    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=2**24, mem_buffer=None))
    try:
        kernel, data = (ggml.utils.from_numpy(each, context) for each in (w, x))
        y = ggml.ggml_conv_1d(context, kernel, data, 1, padding, 1)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, y)
        ggml.ggml_graph_compute_with_ctx(context, graph, 1)
        # ggml lists its axes innermost first.
        return ggml.utils.to_numpy(y).reshape(y.contents.ne[2::-1]).copy()
    finally:
        ggml.ggml_free(context)


def main(folder: str) -> None:
    rng = np.random.default_rng(0)
    w = rng.standard_normal((5, 4, 3)).astype(np.float16)
    for batch in (1, 2):
        x = rng.standard_normal((batch, 4, 17), np.float32)
        np.savez(pathlib.Path(folder, f"ggml_batch{batch}.npz"), x=x, w=w, y=ggml_conv_1d(x, w, 1))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
