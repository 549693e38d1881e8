"""Finds the `Target` of a call: its platform, the local GPU, and that GPU's tuning records."""

import functools

import jax

from jaxconv.dispatch import records
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.target import Interpreter, Target

# So few that even a small problem gives each block several tiles.
_INTERPRETED_MULTIPROCESSORS = 2

# Part of jit's cache key, so a function traced inside the context is not reused outside it.
current_interpreter = jax.make_user_context(None)


def local_gpu() -> jax.Device | None:
    return jax.local_devices(backend="cuda")[0] if default_platform() == "cuda" else None


def target_for(
    platform: str,
    interpreter: Interpreter | None,
    why_portable: str | None = None,
    layer: ConvSpec | None = None,
) -> Target:
    if interpreter is not None:
        return Target(platform, interpreter, multiprocessors=_INTERPRETED_MULTIPROCESSORS)
    if platform == "cuda" and (gpu := local_gpu()) is not None:
        recorded = functools.partial(records.of_call, gpu.device_kind, layer=layer)
        return Target(
            platform, None, gpu.compute_capability, gpu.device_kind, gpu.core_count, recorded
        )
    return Target(platform, why_portable=why_portable)


def platform_of(device: jax.Device) -> str:
    """Returns a device's platform as lowering names it, which tells "cuda" from "rocm"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def default_platform() -> str:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return platform_of(device)


def default_target() -> Target:
    """Returns the target of a call on the default device."""
    return target_for(default_platform(), current_interpreter.value)
