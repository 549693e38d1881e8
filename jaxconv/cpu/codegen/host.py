"""`Host`: the CPU that kernels are generated for."""

import dataclasses
import functools
import importlib
import os
from types import ModuleType

import jax

# A `Host` to use in place of this machine, for tests. It is part of jit's cache key.
forced_host = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Host:
    """A CPU's instructions and cores.

    Attributes:
      triple, name, features: As LLVM spells them.
      lanes: The float32 values in a vector register.
      registers: The number of vector registers.
      has_bfloat16_dot: Whether one instruction adds two bfloat16 products to each lane.
      cores: The number of cores that this process may use.
      has_vnni: Whether one instruction adds four products of bytes to each lane.
    """

    triple: str
    name: str
    features: str
    lanes: int
    registers: int
    has_bfloat16_dot: bool = False
    cores: int = 1
    has_vnni: bool = False

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


def llvm() -> ModuleType:
    """Returns llvmlite's binding, which is imported only when a kernel is wanted."""
    return importlib.import_module("llvmlite.binding")


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def detect() -> Host | str:
    """Returns this machine, or why it cannot run the kernels."""
    try:
        binding = llvm()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported ({error}); run `pip install llvmlite`"
    if os.name != "posix":
        return "the kernels need Linux or macOS"
    triple, name = binding.get_process_triple(), binding.get_host_cpu_name()
    if (arm := Host(triple, name, "+neon", 4, 32, cores=_cores())).is_arm:
        return arm
    has = binding.get_host_cpu_features()
    if not (triple.startswith("x86_64") and all(map(has.get, ("avx2", "fma", "f16c")))):
        return f"the kernels need AVX2 with FMA, or 64-bit Arm, and this CPU ({name}) has neither"
    if all(map(has.get, ("avx512f", "avx512vl", "avx512bw"))):
        bfloat16, vnni = bool(has.get("avx512bf16")), bool(has.get("avx512vnni"))
        return Host(triple, name, has.flatten(), 16, 32, bfloat16, _cores(), vnni)
    return Host(triple, name, has.flatten(), 8, 16, False, _cores(), bool(has.get("avxvnni")))


def current_host() -> Host:
    host = forced_host.value or detect()
    if isinstance(host, str):
        raise NotImplementedError(f"implementation='cpu' cannot run here: {host}.")
    return host
