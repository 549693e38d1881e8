"""What a benchmark compares with: plain JAX, and PyTorch in a process of its own."""

import dataclasses
import functools
import json
import pathlib
import subprocess
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout
from jaxconv.sweep.case import Arrays, Case
from jaxconv.sweep.contraction_case import ContractionCase
from jaxconv.sweep.conv_case import ConvCase
from jaxconv.xla import padding


def is_plain_conv(case: Case) -> bool:
    """Whether it is a layer that `lax` and PyTorch can run."""
    numerics = case.spec().numerics
    return (
        isinstance(case, ConvCase) and not numerics.is_portable and numerics.accumulator != "int32"
    )


def in_jax(case: Case) -> dict[str, Callable[[Arrays], jax.Array]]:
    """The portable modes are timed beside the fast one, and samples beside the whole output."""
    spec = case.spec()
    if is_plain_conv(case):
        return {"lax": plain_lax(spec)}
    if spec.numerics.is_portable:
        wide = formats.widened(spec.numerics.accumulator)
        fast = dataclasses.replace(spec.numerics, accumulate="fast", accumulator=wide)
        return {"fast": case.function("xla", numerics=fast)}
    if not isinstance(case, ContractionCase):
        return {}
    if case.every is not None:
        return {"whole": case.function("xla", every=None)}
    return {} if spec.sum.rules or spec.packed_int8 else {"einsum": plain_einsum(case)}


def plain_einsum(case: ContractionCase) -> Callable[[Arrays], jax.Array]:
    """The contraction as people write it, with the same accumulator and no TF32."""
    numerics, options = case.spec().numerics, case.options

    def function(arrays: Arrays) -> jax.Array:
        a, b = (
            arrays[name].conj() if options[f"conjugate_{name}"] else arrays[name] for name in "ab"
        )
        if a.dtype != b.dtype:  # JAX does not promote fp8.
            a, b = a.astype("bfloat16"), b.astype("bfloat16")
        y = options["alpha"] * jnp.einsum(
            case.subscripts, a, b, precision="highest", preferred_element_type=numerics.accumulator
        )
        if options["beta"] != 0:
            y = y + options["beta"] * arrays["c"].astype(y.dtype)
        return y.astype(numerics.out_dtype)

    return function


def plain_lax(spec: ConvSpec) -> Callable[[dict[str, jax.Array]], jax.Array]:
    """The layer as people write it: one convolution in the operands' type, then the epilogue."""
    axes, spatial = spec.geometry.axes, "DHW"[-spec.geometry.rank :]
    first = spec.layout is Layout.CHANNELS_FIRST
    data, weights = (f"NC{spatial}", f"OI{spatial}") if first else (f"N{spatial}C", f"{spatial}IO")
    dtype = formats.promote(*spec.operand_formats)
    pads_itself = all(axis.mode == "zeros" for axis in axes)

    def layer(arrays: dict[str, jax.Array]) -> jax.Array:
        x = arrays["x"].astype(dtype)
        if not pads_itself:
            channels = 1 if first else -1
            x = jnp.moveaxis(padding.pad(jnp.moveaxis(x, channels, -1), axes), -1, channels)
        y = lax.conv_general_dilated(
            x,
            arrays["w"].astype(dtype),
            [axis.stride for axis in axes],
            [(axis.low, axis.high) for axis in axes] if pads_itself else "VALID",
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=(data, weights, data),
            feature_group_count=spec.geometry.groups,
            precision="highest" if dtype == "float32" else None,  # As for jaxconv: not TF32.
        )
        if "bias" in arrays:
            y = y + lax.broadcast_in_dim(arrays["bias"], y.shape, (data.index("C"),))
        if "residual" in arrays:
            y = y + arrays["residual"]
        if activation := spec.activation:
            options: Any = {
                "gelu": {"approximate": False},
                "leaky_relu": {"negative_slope": activation.negative_slope},
            }
            y = getattr(jax.nn, activation.name)(y, **options.get(activation.name, {}))
        return y.astype(spec.numerics.out_dtype)

    return layer


class Torch:
    """Talks to `torch_peer.py`, so PyTorch may be installed for any Python."""

    def __init__(self, python: str) -> None:
        # -P keeps the script's folder, whose modules shadow others, off the path.
        command = [python, "-P", str(pathlib.Path(__file__).with_name("torch_peer.py"))]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.version, self.has_cuda = self._read()

    def timer(self, spec: ConvSpec, dtype: str, device: str, backward: bool) -> Callable[[], float]:
        """Prepares a layer, and returns a function that times it. It replaces one of that dtype."""
        layer = dataclasses.asdict(spec.geometry) | {
            "bias": spec.bias_dtype is not None,
            "residual": spec.residual_dtype is not None,
            "activation": spec.activation and dataclasses.asdict(spec.activation),
        }
        self._ask(dtype=dtype, device=device, backward=backward, layer=layer)
        return functools.partial(self._ask, dtype=dtype)

    def _ask(self, **request: Any) -> Any:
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
    def alive(self) -> bool:
        return self._process.poll() is None
