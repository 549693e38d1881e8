"""Every use of a private JAX name. Each is looked up on use, so importing this loads no Pallas."""

import contextlib
import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

_INTERPRETER = "jax._src.pallas.mosaic_gpu.interpret"


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    """Explains the error that a moved name causes. It also works as a decorator."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"jaxconv uses {name}, which is private to JAX and has changed in JAX "
            f"{jax.__version__} ({error}). Upgrade jaxconv, or install a JAX that it is tested "
            "with: pip install jax==0.11.2."
        ) from error


class Private(enum.Enum):
    """The private objects that jaxconv calls or patches, by their dotted paths."""

    BACKENDS_ARE_INITIALIZED = "jax._src.xla_bridge.backends_are_initialized"
    CLEAR_EFFECT_TOKENS = "jax._src.dispatch.runtime_tokens.clear"
    ALLOW_EFFECT_IN_CHECKPOINT = "jax._src.effects.remat_allowed_effects.add_type"
    CHECKIFY_RULES = "jax._src.checkify.error_checks"
    CHECK_FOR_NAN = "jax._src.checkify.nan_error_check"
    # Pallas's GPU interpreter.
    INTERPRETER_EFFECTS = f"{_INTERPRETER}.params.get_interpret_effects"
    RESET_INTERPRETER = f"{_INTERPRETER}.gpu_callbacks.reset_gpu_interpret_mode_state"
    GET_RACES = f"{_INTERPRETER}.gpu_callbacks.get_races"
    INTERPRETER_NUMPY = f"{_INTERPRETER}.gpu_callbacks.np"
    READ_BUFFER = f"{_INTERPRETER}.shared_memory.GPUSharedMemory.get_buffer_content"
    END_KERNEL = f"{_INTERPRETER}.shared_memory.GPUSharedMemory.assert_no_barriers_allocated"
    FAIL_KERNEL = f"{_INTERPRETER}.shared_memory.GPUSharedMemory.set_failed"
    RUN_WARPGROUP = "jax._src.pallas.mosaic.interpret.thread_map._run_jaxpr"

    def get(self) -> Any:
        """Returns the object, or raises an `ImportError` that says how to fix its absence."""
        with _using(self.value):
            return pkgutil.resolve_name(self.value)

    def patch(self, replacement: object, undo: contextlib.ExitStack) -> None:
        """Replaces the object until `undo` is closed."""
        path, _, attribute = self.value.rpartition(".")
        original, owner = self.get(), pkgutil.resolve_name(path)
        undo.callback(setattr, owner, attribute, original)
        setattr(owner, attribute, replacement)


def check_for_nan(primitive: Primitive) -> None:
    """Makes `checkify.float_checks` report a NaN in the primitive's results."""
    Private.CHECKIFY_RULES.get()[primitive] = functools.partial(
        Private.CHECK_FOR_NAN.get(), primitive
    )


@_using("the Pallas interpreter's race detector")
def races_found() -> bool:
    return Private.GET_RACES.get()().races_found


@_using("the Pallas interpreter's record of a memory access")
def clipped_at_zero(access: Any) -> tuple[Any, list[int]]:
    """Returns a `READ_BUFFER` access without its negative indices, and how many each slice lost."""
    inside, lost = [], []
    for index in access.range:
        if isinstance(index, slice):
            lost.append(min(index.stop, 0) - min(index.start, 0))
            index = slice(max(index.start, 0), max(index.stop, 0), index.step)
        inside.append(index)
    return dataclasses.replace(access, range=tuple(inside)), lost


@_using("Sharding._to_xla_hlo_sharding")
def device_tiles(array: jax.ShapeDtypeStruct) -> tuple[Sequence[int], Sequence[int]] | None:
    """Returns the shape of XLA's grid of shards and the device of each, or None if replicated."""
    hlo = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not hlo.is_tiled():
        return None
    return hlo.tile_assignment_dimensions(), hlo.tile_assignment_devices()


@_using("the lowering context's parameters")
def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


@_using("the lowering context's tokens")
def has_ordered_effects(context: mlir.LoweringRuleContext) -> bool:
    return bool(context.tokens_in.effects())


@_using("the lowering context's devices")
def partitioned_devices(context: mlir.LoweringRuleContext) -> int:
    """Returns how many devices XLA's partitioner has, or 1 inside `shard_map`."""
    axes = context.module_context.axis_context
    return axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1


@_using("the lowering context's devices")
def with_devices(context: Any, devices: Sequence[jax.Device]) -> mlir.LoweringRuleContext:
    """Returns a copy of a lowering context that has these devices and no abstract mesh."""
    module = context.module_context
    axes = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


@_using("ShapedArray.mat")
def varying_axes(array_type: jax.core.ShapedArray) -> frozenset[Any]:
    """Returns the manual mesh axes on which an array's value differs between devices."""
    return array_type.mat.varying


@_using("scan's parameters")
def scan_operands[T](operands: Sequence[T], params: dict[str, Any]) -> list[list[T]]:
    """Returns the operands of a scan's equation as its constants, its carry and its inputs."""
    return [list(group) for group in params["ft_in"].update(operands).unpack()]


@_using("JaxprEqn.ctx")
def settings_of(equation: JaxprEqn) -> contextlib.AbstractContextManager[object]:
    """Returns a context with the settings that an equation was traced under."""
    return equation.ctx.manager


def bind(primitive: Primitive, arguments: Sequence[object], params: dict[str, Any]) -> Any:
    """Applies a primitive, given the parameters of its equation in a jaxpr."""
    with _using("Primitive.get_bind_params"):
        params = primitive.get_bind_params(params)
    return primitive.bind(*arguments, **params)
