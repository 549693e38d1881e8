"""Compiles IR with llvmlite: to machine code in this process, or to assembly for any host."""

import functools
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jaxconv.cpu.codegen.host import Host, llvm

# An engine owns its machine code, which a compiled JAX program may call at any later time.
_engines: list[object] = []
_lock = threading.Lock()


@functools.cache
def _initialised() -> ModuleType:
    binding = llvm()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _new_machine(host: Host) -> Any:
    target = _initialised().Target.from_triple(host.triple)
    return target.create_target_machine(cpu=host.name, features=host.features, opt=2, jit=True)


# A target machine that has generated code holds about a megabyte, so all kernels share it.
_code_generator = functools.cache(_new_machine)


def _optimised(text: str, host: Host) -> Any:
    """Returns the optimised module. The generator does its own unrolling and vectorising."""
    binding, machine = _initialised(), _code_generator(host)
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    module.verify()
    # LLVM's -O1 takes four times as long as these passes, and its kernels are no faster.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, binding.create_pass_builder(machine, options))
    return module


def load(text: str, host: Host, symbols: Mapping[str, int] | None = None) -> Any:
    """Compiles IR that may call `symbols`. The result has `get_function_address(name)`."""
    with _lock:
        binding = _initialised()
        code = _code_generator(host).emit_object(_optimised(text, host))
        for name, address in (symbols or {}).items():
            binding.add_symbol(name, address)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(host))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine


def assembly(text: str, host: Host) -> str:
    with _lock:
        return _code_generator(host).emit_assembly(_optimised(text, host))
