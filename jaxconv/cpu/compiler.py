"""Compiles IR with llvmlite: to machine code in this process, or to assembly for any host."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

from jaxconv.cpu.host import Host, llvm

# An engine owns its machine code, which a compiled JAX program may call at any later time.
_engines: list[Any] = []
_lock = threading.Lock()


@functools.cache
def _initialised() -> Any:
    binding = llvm()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _optimised(text: str, host: Host) -> tuple[Any, Any]:
    """Returns the module and its target machine. The generator unrolls and vectorises itself."""
    binding = _initialised()
    machine = binding.Target.from_triple(host.triple).create_target_machine(
        cpu=host.name, features=host.features, opt=2, jit=True
    )
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module, machine


def load(text: str, host: Host, symbols: Mapping[str, int] | None = None) -> Any:
    """Compiles IR that may call `symbols`. The result has `get_function_address(name)`."""
    with _lock:
        binding = _initialised()
        for name, address in (symbols or {}).items():
            binding.add_symbol(name, address)
        engine = binding.create_mcjit_compiler(*_optimised(text, host))
        engine.finalize_object()
        _engines.append(engine)
        return engine


def assembly(text: str, host: Host) -> str:
    with _lock:
        module, machine = _optimised(text, host)
        return machine.emit_assembly(module)
