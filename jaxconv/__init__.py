"""Differentiable convolutions for JAX in which every rounding is stated."""

import importlib
from types import ModuleType

from jaxconv import lax
from jaxconv.ops.causal_conv import causal_conv, causal_conv_transpose, initial_history
from jaxconv.ops.contract import contract
from jaxconv.ops.conv import conv
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.ops.explain import Explanation, explain
from jaxconv.ops.im2col import im2col
from jaxconv.ops.norms.group_norm import group_norm
from jaxconv.ops.norms.rms_norm import rms_norm
from jaxconv.ops.packing import PackedWeights, pack_weights
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.quantized.quantize import quantize
from jaxconv.ops.round_to import round_to
from jaxconv.spec.accumulate.order import SumOrder
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics
from jaxconv.spec.quantization.recipes import Recipe
from jaxconv.transforms.operations import Operation
from jaxconv.transforms.streams.stream import stream
from jaxconv.transforms.with_numerics import with_numerics

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Norm",
    "Numerics",
    "Operation",
    "PackedWeights",
    "Quantized",
    "Recipe",
    "SumOrder",
    "causal_conv",
    "causal_conv_transpose",
    "contract",
    "conv",
    "conv_transpose",
    "explain",
    "group_norm",
    "im2col",
    "initial_history",
    "lax",
    "pack_weights",
    "quantize",
    "rms_norm",
    "round_to",
    "stream",
    "with_numerics",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("nnx", "testing"):  # Loaded on first use: one needs Flax, and one is for tests.
        return importlib.import_module(f"jaxconv.{name}")
    raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
