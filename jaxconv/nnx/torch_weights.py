"""Loads a PyTorch state dict into jaxconv's layers and Flax's norms."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxconv.nnx.causal_conv_transpose import CausalConvTranspose
from jaxconv.nnx.conv_transpose import ConvTranspose, flip_taps, swap_features
from jaxconv.nnx.layer import ConvLayer
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.spec import checks

_NORMS = (RMSNorm, nnx.RMSNorm, nnx.LayerNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.BatchNorm)
_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# The names of a weight's magnitude and direction, in PyTorch's two forms of weight norm.
_WEIGHT_NORM = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)
_TRANSPOSED = (ConvTranspose, CausalConvTranspose)


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """A parameter, the shape that PyTorch gives it, and the conversion from that layout."""

    variable: nnx.Variable[jax.Array]
    shape: tuple[int, ...]
    arrange: Callable[[np.ndarray], np.ndarray] = np.asarray


def load_torch_state_dict(
    model: nnx.Module, state_dict: Mapping[str, object], *, skip: str | Collection[str] = ()
) -> None:
    """Sets the parameters of a model's jaxconv layers and Flax norms from PyTorch's: all or none.

    The layer at `model.blocks[0].conv` takes "blocks.0.conv.weight" and "blocks.0.conv.bias". The
    members of an `nnx.Sequential` are numbered as in PyTorch, with no "layers". Each value is
    rearranged, rounded to its parameter's dtype and given its sharding. A state dict holds no
    strides or padding, so the layers must be built with the right ones. A weight that is
    stored with weight norm, as a magnitude and a direction, is multiplied out.

    Args:
      model: A layer, or a module that holds some at any depth. It may come from `nnx.eval_shape`.
      state_dict: PyTorch tensors, or anything that `numpy.asarray` makes a floating-point array of.
      skip: Dotted paths to leave alone, with all below them, in the model and the state dict both.

    Raises:
      ValueError: Entries are missing, extra, misshapen or not floating-point, or the model has
        parameters of other layers. It names every one, and the model is unchanged.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nnx.Module.")
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict is a {type(state_dict).__name__}; pass a mapping from names to arrays, "
            "such as a PyTorch module's state_dict()."
        )
    skipped = (skip,) if isinstance(skip, str) else tuple(skip)
    parameters = dict(_parameters(model))
    problems = [
        f"skip has {path!r}, which matches nothing; correct or remove it"
        for path in skipped
        if not any(_is_under(name, path) for name in (*parameters, *state_dict))
    ]

    def is_wanted(name: str) -> bool:
        return not any(_is_under(name, path) for path in skipped)

    sources = {name: _entries_for(name, state_dict) for name in parameters}
    known = {entry for entries in sources.values() for entry in entries}
    # A batch norm's count of batches has no use without PyTorch's `momentum=None`.
    known |= {name.replace("running_mean", "num_batches_tracked") for name in parameters}
    extra = [name for name in state_dict if name not in known and is_wanted(name)]
    values = []
    for name in filter(is_wanted, parameters):
        if (target := parameters[name]) is None:
            problems.append(
                f"{name!r} is not in a jaxconv layer or a norm; skip it, and set it after"
            )
        elif not sources[name]:
            guess = checks.nearest(name, [str(each) for each in extra])
            problems.append(f"{name!r} is missing" + (f" (is it {guess!r}?)" if guess else ""))
        else:
            try:
                values.append(
                    (
                        target.variable,
                        _converted([state_dict[each] for each in sources[name]], target),
                    )
                )
            except (TypeError, ValueError) as error:
                problems.append(f"{name!r} cannot be used: {error}")
    problems += [f"{name!r} has no place in the model; rename or skip it" for name in extra]
    if problems:
        raise ValueError(
            "\n  ".join(["state_dict does not fit, so nothing was loaded:", *problems])
        )
    for variable, value in values:
        variable.set_value(value)


def _is_under(name: str, path: str) -> bool:
    return f"{name}.".startswith(f"{path}.")


def _entries_for(name: str, state_dict: Mapping[str, object]) -> list[str]:
    """Returns a parameter's own entry, or those of its magnitude and direction, or none."""
    pairs = _WEIGHT_NORM if name.rpartition(".")[2] == "weight" else ()
    options = [[name], *([name.removesuffix("weight") + part for part in pair] for pair in pairs)]
    return next((each for each in options if all(entry in state_dict for entry in each)), [])


def _parameters(model: nnx.Module) -> Iterator[tuple[str, _Parameter | None]]:
    """Yields PyTorch's name for each parameter, with None if its layer cannot be loaded."""
    nodes = dict(nnx.iter_graph(model))
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param | nnx.BatchStat):
            continue
        *parents, own = (
            str(part)
            for depth, part in enumerate(path)
            if not (part == "layers" and isinstance(nodes.get(path[:depth]), nnx.Sequential))
        )
        target: _Parameter | None
        match nodes.get(path[:-1]), own:
            case ConvLayer() as layer, "kernel":
                own, target = "weight", _kernel_parameter(layer)
            case ConvLayer() as layer, "bias":
                target = _Parameter(node, (layer.out_features,))
            case norm, _ if isinstance(norm, _NORMS) and own in _NORM_NAMES:
                own, target = _NORM_NAMES[own], _Parameter(node, node.get_value().shape[-1:])
            case _:
                target = None
        yield ".".join([*parents, own]), target


def _kernel_parameter(layer: ConvLayer) -> _Parameter:
    features, groups = (layer.out_features, layer.in_features), layer.feature_group_count
    whole, split = features[::-1] if isinstance(layer, _TRANSPOSED) else features

    def arrange(weight: np.ndarray) -> np.ndarray:
        kernel = np.moveaxis(weight, (0, 1), (-1, -2))
        is_flipped = isinstance(layer, _TRANSPOSED) and not layer.transpose_kernel
        return flip_taps(swap_features(kernel, groups)) if is_flipped else kernel

    return _Parameter(layer.kernel, (whole, split // groups, *layer.kernel_size), arrange)


def _multiplied_out(magnitude: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Returns weight norm's weight. Its norm is over the axes where the magnitude has size 1."""
    shape = magnitude.shape or (1,) * direction.ndim
    pairs = list(zip(shape, direction.shape, strict=False))
    if len(shape) != direction.ndim or any(own not in (1, size) for own, size in pairs):
        raise ValueError(f"its magnitude is {magnitude.shape} and its direction {direction.shape}")
    wide, axes = direction.astype(float), tuple(i for i, size in enumerate(shape) if size == 1)
    return wide * (magnitude.astype(float) / np.sqrt((wide * wide).sum(axes, keepdims=True)))


def _converted(values: list[object], target: _Parameter) -> jax.Array:
    arrays, old = list(map(_as_numpy, values)), target.variable.get_value()
    for array in arrays:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(
                f"it has dtype {array.dtype}; pass floating-point values, and view raw bfloat16 "
                "bits with .view(ml_dtypes.bfloat16)"
            )
    array = _multiplied_out(*arrays) if arrays[1:] else arrays[0]
    if array.shape != target.shape:
        raise ValueError(f"it has shape {array.shape}, but the layer takes {target.shape}")
    array = target.arrange(array)
    if array.shape != old.shape:
        raise ValueError(
            f"the parameter is a stack of shape {old.shape}; load each layer, then stack them"
        )
    # A copy, or the parameter could share memory with a tensor that goes on changing.
    new = jnp.array(array.astype(old.dtype))
    sharding = getattr(old, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return new
    is_concrete = isinstance(sharding.mesh, jax.sharding.Mesh)  # It is not, after `nnx.eval_shape`.
    return jax.device_put(new, sharding if is_concrete else sharding.spec)


def _as_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A PyTorch tensor, which NumPy cannot read in bfloat16 or fp8.
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    return np.asarray(value)
