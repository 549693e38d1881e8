"""What a call is being lowered for: a platform, and perhaps the kernel interpreter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.pallas import hopper

# So few that even a small problem gives each block several tiles.
_INTERPRETED_MULTIPROCESSORS = 2


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs kernels without a GPU. `jaxconv.testing.interpret_pallas` supplies one.

    Attributes:
      params: Pallas's `interpret` argument.
      effects: The JAX effects of an interpreted kernel.
      after_kernel: Traced after each kernel, to report what the interpreter found.
    """

    params: Any
    effects: frozenset[Any]
    after_kernel: Callable[[], None]


# Part of jit's cache key, so a function traced inside the context is not reused outside it.
current_interpreter = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Target:
    """`compute_capability` and `device_kind` are None unless this host has an NVIDIA GPU to ask."""

    platform: str
    interpreter: Interpreter | None = None
    compute_capability: str | None = None
    device_kind: str | None = None
    multiprocessors: int = hopper.MULTIPROCESSORS

    def why_not_hopper(self) -> str | None:
        if self.interpreter is None and self.platform != "cuda":
            return (
                f"the kernel needs a Hopper GPU, and this call is for {self.platform}; to simulate "
                "one, make the call inside `with jaxconv.testing.interpret_pallas():`"
            )
        if self.interpreter is None and self.compute_capability not in (None, "9.0"):
            return (
                "the kernel needs a Hopper GPU (compute capability 9.0), and this one has "
                f"{self.compute_capability}"
            )
        return None


def local_gpu() -> Any:
    return jax.local_devices(backend="cuda")[0] if default_platform() == "cuda" else None


def target_for(platform: str, interpreter: Interpreter | None) -> Target:
    if interpreter is not None:
        return Target(platform, interpreter, multiprocessors=_INTERPRETED_MULTIPROCESSORS)
    if platform == "cuda" and (gpu := local_gpu()) is not None:
        return Target(platform, None, gpu.compute_capability, gpu.device_kind, gpu.core_count)
    return Target(platform)


def platform_of(device: Any) -> str:
    """A device's platform as lowering names it, which tells "cuda" from "rocm"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def default_platform() -> str:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return platform_of(device)


def default_target() -> Target:
    """That of a call made here and now."""
    return target_for(default_platform(), current_interpreter.value)
