"""Matrix products as NVIDIA's tensor cores sum them."""

import numpy as np

from benchmarks.verdicts import formats
from jaxconv.testing import oracle

# The operands that each takes. float32 is truncated to TF32.
GPUS = {"V100": ("float16",), "A100": formats.DTYPES, "H100": formats.DTYPES}


def multiply(gpu: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `a @ b` in float32."""
    return oracle.tensor_core_dot(a[:, None], b.T, 0, gpu.lower())
