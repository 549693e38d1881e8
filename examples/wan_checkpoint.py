"""Reads the decoder of a diffusers `AutoencoderKLWan`, and latents for it."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np

PUBLISHED = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_WEIGHTS = "diffusion_pytorch_model.safetensors"
_PARTS = {
    "resnets": ("norm1", "conv1", "norm2", "conv2"),
    "attentions": ("norm", "to_qkv", "proj"),
    "upsamplers": ("resample.1",),
}


def _folder(model):
    """Returns the VAE's folder, given that or its pipeline's, or a hub name to download."""
    root = pathlib.Path(model)
    if not root.is_dir():
        import huggingface_hub

        wanted = [f"{sub}{name}" for sub in ("", "vae/") for name in ("config.json", _WEIGHTS)]
        try:
            root = pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"model={model!r} is not a folder, and it cannot be downloaded ({error}); check "
                "the name, or download it and pass its folder."
            ) from None
    for folder in (root / "vae", root):
        if (folder / _WEIGHTS).is_file() and (folder / "config.json").is_file():
            return folder
    raise ValueError(f"model={model!r} has no config.json and {_WEIGHTS}; pass a VAE's folder.")


def _read_config(path):
    try:
        config = dict(json.loads(path.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}); download it again.") from None
    if (name := config.get("_class_name")) != "AutoencoderKLWan":
        found = "no _class_name" if name is None else f"_class_name={name!r}"
        raise ValueError(f"{path} has {found}; pass the folder of Wan 2.1's AutoencoderKLWan.")
    for key in ("is_residual", "patch_size"):
        if config.get(key):
            raise ValueError(
                f"{path} has {key}={config[key]!r}, which only Wan 2.2 sets; pass Wan 2.1's VAE."
            )
    return config


def _required_layers(path):
    """Returns a layer of each module that the config asks for. The weights give the sizes."""
    config = _read_config(path)
    blocks = config.get("num_res_blocks", 2)
    in_time = config.get("temperal_downsample", [False, True, True])  # Spelled so in diffusers.
    if blocks not in range(100) or not isinstance(in_time, list):
        raise ValueError(
            f"{path} has num_res_blocks={blocks!r} and temperal_downsample={in_time!r}; pass a "
            "config with a count and a list."
        )
    stages = [f"up_blocks.{stage}" for stage in range(len(in_time) + 1)]
    layers = [f"{stage}.resnets.{i}.conv1" for stage in stages for i in range(int(blocks) + 1)]
    for stage, doubles_time in zip(stages, in_time[::-1], strict=False):
        parts = ["resample.1", "time_conv"] if doubles_time else ["resample.1"]
        layers += [f"{stage}.upsamplers.0.{part}" for part in parts]
    return layers


def _check_weights(weights, required, path):
    """Raises on a missing norm or module, which the decoder would otherwise silently skip."""
    layers = ["conv_in", "post_quant_conv", "norm_out", "conv_out", *required]
    layers += [
        f"{name}.{part}" for name in modules(weights) for part in _PARTS[name.split(".")[-2]]
    ]
    for layer in layers:
        for kind in ["gamma"] if "norm" in layer else ["weight", "bias"]:
            if f"{layer}.{kind}" not in weights:
                raise ValueError(f"{path} lacks the decoder's {layer}.{kind}; pass the whole VAE.")


def load(model, dtype="float32"):
    """Returns the weights by diffusers' names, without the prefix "decoder."."""
    import safetensors

    folder, weights = _folder(model), {}
    required = _required_layers(folder / "config.json")
    try:
        with safetensors.safe_open(folder / _WEIGHTS, "numpy") as file:
            names = file.keys()
            for name in names:
                if name.startswith(("decoder.", "post_quant_conv.")):
                    weights[name.removeprefix("decoder.")] = arranged(name, file.get_tensor(name))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{folder / _WEIGHTS} is damaged ({error}); download it again.") from None
    _check_weights(weights, required, folder / _WEIGHTS)
    return {name: jnp.asarray(each, dtype) for name, each in weights.items()}


def arranged(name, tensor):
    """Returns a kernel as (T, H, W, Cin, Cout), and any other tensor flat."""
    if not name.endswith("weight"):
        return tensor.reshape(-1)
    return (tensor if tensor.ndim == 5 else tensor[:, :, None]).transpose(2, 3, 4, 1, 0)


def modules(weights):
    """Returns the residual blocks, attention and upsamplers, in the order that they run."""
    parts = (name.split(".") for name in weights if name.startswith("up_blocks."))
    order = sorted({(int(stage), kind, int(index)) for _, stage, kind, index, *_ in parts})
    middle = (f"mid_block.{name}" for name in ("resnets.0", "attentions.0", "resnets.1"))
    return [*middle, *(f"up_blocks.{stage}.{kind}.{index}" for stage, kind, index in order)]


def read_latents(path):
    try:
        latents = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy array ({error}); use numpy.save.") from None
    if latents.ndim != 5 or not latents.size or latents.dtype.char not in "efd":
        raise ValueError(
            f"{path} holds {latents.dtype}{list(latents.shape)}; pass floats of shape "
            "(N, C, T, H, W)."
        )
    return latents if latents.dtype.isnative else latents.astype(np.float32)
