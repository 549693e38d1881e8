"""Loads a PyTorch state dict into jaxconv's layers."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxconv.nnx.conv_transpose import ConvTranspose, flip_taps, swap_features
from jaxconv.nnx.layer import ConvLayer
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.spec import checks


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """A parameter, the shape that PyTorch gives it, and the conversion from that layout."""

    variable: nnx.Variable[jax.Array]
    shape: tuple[int, ...]
    arrange: Callable[[np.ndarray], np.ndarray] = np.asarray


def load_torch_state_dict(
    model: nnx.Module, state_dict: Mapping[str, object], *, skip: str | Collection[str] = ()
) -> None:
    """Sets the parameters of a model's jaxconv layers from PyTorch's, all of them or none.

    The layer at `model.blocks[0].conv` takes "blocks.0.conv.weight" and "blocks.0.conv.bias". The
    members of an `nnx.Sequential` are numbered as in PyTorch, with no "layers". Each value is
    rearranged, rounded to its parameter's dtype and given its sharding. A state dict holds no
    strides or padding, so the layers must be built with the right ones.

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

    extra = [name for name in state_dict if name not in parameters and is_wanted(name)]
    values = []
    for name in filter(is_wanted, parameters):
        if (target := parameters[name]) is None:
            problems.append(f"{name!r} is not in a jaxconv layer; skip its layer, and set it after")
        elif name not in state_dict:
            guess = checks.nearest(name, [str(each) for each in extra])
            problems.append(f"{name!r} is missing" + (f" (is it {guess!r}?)" if guess else ""))
        else:
            try:
                values.append((target.variable, _converted(state_dict[name], target)))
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


def _parameters(model: nnx.Module) -> Iterator[tuple[str, _Parameter | None]]:
    """Yields PyTorch's name for each parameter, with None if it is not in a jaxconv layer."""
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
            case RMSNorm() as norm, "scale":
                own, target = "weight", _Parameter(node, (norm.num_features,))
            case _:
                target = None
        yield ".".join([*parents, own]), target


def _kernel_parameter(layer: ConvLayer) -> _Parameter:
    features, groups = (layer.out_features, layer.in_features), layer.feature_group_count
    whole, split = features[::-1] if isinstance(layer, ConvTranspose) else features

    def arrange(weight: np.ndarray) -> np.ndarray:
        kernel = np.moveaxis(weight, (0, 1), (-1, -2))
        is_flipped = isinstance(layer, ConvTranspose) and not layer.transpose_kernel
        return flip_taps(swap_features(kernel, groups)) if is_flipped else kernel

    return _Parameter(layer.kernel, (whole, split // groups, *layer.kernel_size), arrange)


def _converted(value: object, target: _Parameter) -> jax.Array:
    array, old = _as_numpy(value), target.variable.get_value()
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"it has dtype {array.dtype}; pass floating-point values, and view raw bfloat16 bits "
            "with .view(ml_dtypes.bfloat16)"
        )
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
