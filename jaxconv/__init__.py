"""Differentiable convolutions for JAX in which every rounding is stated."""

import importlib
from types import ModuleType

from jaxconv.ops.contract import contract
from jaxconv.ops.conv import conv
from jaxconv.ops.explain import Explanation, explain
from jaxconv.ops.im2col import im2col
from jaxconv.ops.packing import PackedWeights, pack_weights
from jaxconv.ops.round_to import round_to
from jaxconv.spec.numerics import Numerics

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Numerics",
    "PackedWeights",
    "contract",
    "conv",
    "explain",
    "im2col",
    "pack_weights",
    "round_to",
]


def __getattr__(name: str) -> ModuleType:
    if name == "testing":  # Loaded on first use: models never need it.
        return importlib.import_module("jaxconv.testing")
    raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
