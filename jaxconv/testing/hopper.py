"""Compiles for an H100 or an A100 on a machine with no GPU, and reads the assembler's output."""

import dataclasses
import functools
import importlib.util
import os
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

# Importing this sets variables in the environment, which must outlive the patch below.
from jax.experimental.pallas import mosaic_gpu  # noqa: F401

# Each GPU's published limits, as XLA's GpuTargetConfigProto.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 15 }}
gpu_device_info {{
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  device_memory_size: 85000000000
  {limits}
}}
"""
_H100_LIMITS = """
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
"""
_A100_LIMITS = """
  cuda_compute_capability { major: 8 minor: 0 }
  core_count: 108
  fpus_per_core: 64
  clock_rate_ghz: 1.41
  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936
  l2_cache_size: 41943040
  memory_bandwidth: 2039040000000
"""
GPUS = {
    "h100": _TARGET_CONFIG.format(name="NVIDIA H100 80GB HBM3", limits=_H100_LIMITS),
    "a100": _TARGET_CONFIG.format(name="NVIDIA A100-SXM4-80GB", limits=_A100_LIMITS),
}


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


def devices(count: int = 1, gpu: str = "h100") -> list[jax.Device]:
    """Returns GPUs that can be compiled for, but not run on."""
    if toolkit() is None:
        raise RuntimeError("Compiling for a GPU needs the CUDA packages of jaxconv's test extra.")
    described = {"platform": "cuda", "target_config": GPUS[gpu], "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("", **described).devices


def lower_for(gpu: str, function: Callable[..., object], *arguments: object) -> jax.stages.Lowered:
    """Lowers a function of arrays, or of their shapes, for one GPU."""
    whole = jax.NamedSharding(jax.sharding.Mesh(devices(1, gpu), ("gpu",)), jax.P())
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole), arguments
    )
    return jax.jit(function).lower(*shapes)


def float_instructions(function: Callable[..., object], *arguments: object) -> set[str]:
    """Returns the PTX instructions on floats, and the library calls on them, that an H100 runs."""
    with tempfile.TemporaryDirectory() as folder:
        options: Any = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        hlo = lower_for("h100", function, *arguments).compile(options).as_text() or ""
        ptx = "".join(path.read_text() for path in pathlib.Path(folder).glob("*.ptx"))
    if not ptx:
        raise RuntimeError("XLA wrote no PTX. It may have taken this program from a cache.")
    names = re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]*)\s", ptx, re.MULTILINE)
    calls = re.findall(r'= \(?(?:b?f|c)\d+\[.*custom_call_target="(__cu[^"]+)"', hlo)
    return {name for name in names if re.search(r"\.(b?f|tf)\d\d", name)} | {*calls}


def compile_for_hopper(
    function: Callable[..., object], *arguments: object, are_placed: bool = False
) -> Assembly:
    """Compiles a function of arrays, or of their shapes, that launches Mosaic GPU kernels.

    It is for one GPU, unless the arguments `are_placed` by shardings on a mesh of `devices`.
    """
    root = toolkit()
    lower = (
        jax.jit(function).lower if are_placed else functools.partial(lower_for, "h100", function)
    )
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_CUDA_ROOT=str(root)):
            compiled = lower(*arguments).compile()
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
