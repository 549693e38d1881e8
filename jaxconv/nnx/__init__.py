"""Flax NNX layers that run on jaxconv, and a loader for PyTorch's weights."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ModuleNotFoundError(
        "jaxconv.nnx needs Flax; install it with pip install 'jaxconv[flax]'.", name="flax"
    ) from error

from jaxconv.nnx.causal_conv import CausalConv
from jaxconv.nnx.causal_conv_transpose import CausalConvTranspose
from jaxconv.nnx.conv import Conv
from jaxconv.nnx.conv_transpose import ConvTranspose
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.nnx.torch_weights import load_torch_state_dict

__all__ = [
    "CausalConv",
    "CausalConvTranspose",
    "Conv",
    "ConvTranspose",
    "RMSNorm",
    "load_torch_state_dict",
]
