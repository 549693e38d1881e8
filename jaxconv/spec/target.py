"""`Target`: what a back end may know about the hardware that a call is lowered for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import NormCallSpec

H100_MULTIPROCESSORS = 132
EXPORTED = "this call is being exported"


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs kernels without a GPU. `jaxconv.testing.interpret_pallas` supplies one.

    Attributes:
      params: Pallas's `interpret` argument.
      effects: The JAX effects of an interpreted kernel.
      before_kernel: Traced with each kernel's inputs, to prepare the interpreter.
      after_kernel: Traced after each kernel, to report what the interpreter found.
    """

    params: object
    effects: frozenset[object]
    before_kernel: Callable[..., None]
    after_kernel: Callable[[], None]


class Measurement(Protocol):
    """The part of a tuning record that a back end reads."""

    @property
    def config(self) -> Any: ...
    @property
    def beats_xla(self) -> bool: ...


def _none(spec: ConvSpec | NormCallSpec, backward: bool) -> Sequence[Measurement]:
    return ()  # Not a lambda, because `tune` sends a Target between processes.


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform, and what is known of its device. `dispatch.target.target_for` makes one.

    Attributes:
      compute_capability, device_kind: None unless this host has an NVIDIA GPU to ask.
      measurements: Given a spec and whether the pass is backward, returns the kernel configs that
        passed on this device, fastest first.
      why_portable: If another process may run the program, why. It then cannot use CPU kernels.
    """

    platform: str
    interpreter: Interpreter | None = None
    compute_capability: str | None = None
    device_kind: str | None = None
    multiprocessors: int = H100_MULTIPROCESSORS
    measurements: Callable[[ConvSpec | NormCallSpec, bool], Sequence[Measurement]] = _none
    why_portable: str | None = None
