"""PyTorch as a benchmark's peer, in a process of its own."""

import dataclasses
import functools
import json
import math
import pathlib
import subprocess
from collections.abc import Callable
from typing import Any

from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import NormCallSpec


def _layer(spec: ConvSpec | NormCallSpec) -> dict[str, Any]:
    activation = spec.activation
    has_parameter = activation and activation.definition.default_parameter is not None
    epilogue = {
        "norm": spec.norm and dataclasses.asdict(spec.norm),
        "activation": activation and activation.name,
        "parameter": [activation.parameter] if activation and has_parameter else [],
    }
    if isinstance(spec, NormCallSpec):
        if spec.norm.groups is None:
            return epilogue | {"rows": spec.rows, "spanned": []}
        spanned = [spec.out_shape[axis] for axis in spec.norm.axes]
        return epilogue | {"rows": spec.rows // math.prod(spanned), "spanned": spanned}
    return dataclasses.asdict(spec.geometry) | {
        "sizes": spec.geometry.x_shape[1:-1],
        "transposed": spec.is_transposed,
        "bias": spec.bias_dtype is not None,
        "residual": spec.residual_dtype is not None,
        **epilogue,
    }


class Torch:
    """Talks to `torch_peer.py`, so PyTorch may be installed for any Python."""

    def __init__(self, python: str) -> None:
        # -P keeps the script's folder, whose modules shadow others, off the path.
        command = [python, "-P", str(pathlib.Path(__file__).with_name("torch_peer.py"))]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.version, self.has_cuda = self._read()

    def timer(
        self, spec: ConvSpec | NormCallSpec, dtype: str, device: str, backward: bool
    ) -> Callable[[], float]:
        """Prepares a layer, and returns a function that times it. It replaces one of that dtype."""
        self._ask(dtype=dtype, device=device, backward=backward, layer=_layer(spec))
        return functools.partial(self._ask, dtype=dtype)

    def _ask(self, **request: object) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise ChildProcessError("PyTorch's process ended; its message, if any, is above.")
        reply = json.loads(line)
        if "error" in reply:
            raise ChildProcessError(reply["error"])
        return reply["value"]

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None
