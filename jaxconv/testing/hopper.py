"""Compiles for an H100 (sm_90a) on a machine with no GPU, and reads the assembler's output."""

import dataclasses
import importlib.util
import os
import pathlib
import re
import tempfile
from collections.abc import Callable
from unittest import mock

import jax
from jax.experimental import topologies

# Importing this sets variables in the environment, which must outlive the patch below.
from jax.experimental.pallas import mosaic_gpu  # noqa: F401

# The SXM5 H100's published limits, as XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3352320000000
}
"""


@dataclasses.dataclass(frozen=True)
class Assembly:
    """A summary of compiled kernels. `serialised` means that ptxas kept wgmmas from overlapping."""

    kernels: int
    registers: int
    spilled_bytes: int
    serialised: bool
    opcodes: frozenset[str]
    temporary_bytes: int
    hlo: str = dataclasses.field(repr=False)


def toolkit() -> pathlib.Path | None:
    """Returns the folder of NVIDIA's pip packages, or None if a tool or the plugin is missing."""
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia is None or importlib.util.find_spec("jax_cuda13_plugin") is None:
        return None
    roots = (pathlib.Path(folder, "cu13") for folder in nvidia.submodule_search_locations or ())
    tools = ("ptxas", "nvdisasm")
    return next((root for root in roots if all((root / "bin" / t).exists() for t in tools)), None)


def devices(count: int = 1) -> list[jax.Device]:
    """Returns H100s that can be compiled for, but not run on."""
    if toolkit() is None:
        raise RuntimeError("Compiling for Hopper needs the CUDA packages of jaxconv's test extra.")
    described = {"platform": "cuda", "target_config": _H100, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("", **described).devices


def compile_for_hopper(
    function: Callable[..., object], *arguments: object, are_placed: bool = False
) -> Assembly:
    """Compiles a function of arrays, or of their shapes, that launches Mosaic GPU kernels.

    It is for one GPU, unless the arguments `are_placed` by shardings on a mesh of `devices`.
    """
    root, shapes = toolkit(), arguments
    if not are_placed:
        whole = jax.NamedSharding(jax.sharding.Mesh(devices(), ("gpu",)), jax.P())
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole), arguments
        )
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_CUDA_ROOT=str(root)):
            compiled = jax.jit(function).lower(*shapes).compile()
        log, sass = (
            "".join(path.read_text() for path in pathlib.Path(folder).glob(pattern))
            for pattern in ("*.ptxas", "*.sass*")
        )
    registers = re.findall(r"Used (\d+) registers", log)
    if not registers or not sass:
        raise RuntimeError(
            "The assembler reported no kernel. If this process has compiled it before, it came "
            "from a cache; change a size, or compile it in a new process."
        )
    memory = compiled.memory_analysis()
    assert memory is not None
    return Assembly(
        len(registers),
        max(map(int, registers)),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        "serialized" in log,
        frozenset(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][A-Z0-9]+)", sass)),
        memory.temp_size_in_bytes,
        compiled.as_text() or "",
    )
