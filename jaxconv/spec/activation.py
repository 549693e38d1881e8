"""Which activation a call asks for."""

import dataclasses
import math
import numbers
from typing import Any

from jaxconv.spec import checks

ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu")


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    negative_slope: float = 0.01  # Read by leaky_relu only.


def parse_activation(value: Any) -> Activation | None:
    """Reads None, a name, or ("leaky_relu", slope)."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return Activation(checks.choice("activation", value, ACTIVATIONS))
    match value:
        case ("leaky_relu", numbers.Real() as slope) if math.isfinite(slope):
            return Activation("leaky_relu", float(slope))
    raise ValueError(
        f"activation={value!r} is not understood; pass a name, or ('leaky_relu', slope) with a "
        "finite number for the slope."
    )
