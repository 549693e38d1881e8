"""The Wan 2.1 VAE decoder, streamed so that its memory does not grow with the video.

  python -m examples.wan_decoder LATENTS.npy FRAMES.npy [--model FOLDER_OR_HUB_NAME] [--winograd]

Latents are (N, 16, T, H, W), as diffusers' `vae.decode` takes them. Frames are
(N, 3, 1 + 4(T - 1), 8H, 8W), from -1 to 1.
"""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from examples import console, wan_checkpoint

WAN_NORM = {"eps": 1e-12, "clamp": True}


def upsample_and_convolve(x, w, bias, **options):
    """Returns 2x nearest upsampling and a 3x3 conv, as a transposed 4x4 with 4/9 of the work."""
    taps = jnp.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], w.dtype)
    w = jnp.einsum("ah,bw,thwio->tabio", taps, taps, w, precision="highest")
    return jaxconv.conv_transpose(x, w, bias, stride=(1, 2, 2), padding=(0, 1, 1), **options)


def attend(qkv):
    """Returns single-head self-attention within each frame."""
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], -1, qkv.shape[-1]), 3, axis=-1)
    scores = jnp.einsum("ntqc,ntkc->ntqk", q, k, precision="highest") / q.shape[-1] ** 0.5
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
    return jnp.matmul(shares, v, precision="highest").reshape(*qkv.shape[:-1], -1)


@functools.partial(
    jax.jit, static_argnames=("implementation", "accumulate"), donate_argnames="histories"
)
def decode_chunk(weights, histories, latents, implementation=None, accumulate="fast"):
    """Returns frames and the next histories. With no histories, it takes a video's first latent."""
    updated, numerics = {}, jaxconv.Numerics(accumulate=accumulate)

    def conv(name, x, residual=None, norm=None, activation="silu", keep=True):
        """Returns the layer's output, and that after `norm`, which belongs to the next layer."""
        w, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        options = {"residual": residual, "numerics": numerics, "implementation": implementation}
        if norm in weights:
            norm = jaxconv.Norm(weights[norm], **WAN_NORM)
            options |= {"norm": norm, "activation": activation, "return_prenorm": keep}
        if "resample" in name:
            y = upsample_and_convolve(x, w, bias, **options)
        else:
            y, updated[name] = jaxconv.causal_conv(
                x, w, bias, history=histories.get(name), **options
            )
            if not histories:  # Zeros come before the first frame, so only the last tap counts.
                y = jaxconv.conv(x, w[-1:], bias, padding="same", **options)
        return y[::-1] if isinstance(y, tuple) else (y, y)

    def block(name, x, normed, **following):
        if f"{name}.conv_shortcut.weight" in weights:
            x, _ = conv(f"{name}.conv_shortcut", x)
        _, normed = conv(f"{name}.conv1", normed, norm=f"{name}.norm2.gamma", keep=False)
        return conv(f"{name}.conv2", normed, x, **following)

    def attention(name, x, normed, **following):
        return conv(f"{name}.proj", attend(conv(f"{name}.to_qkv", normed)[0]), x, **following)

    def upsample(name, x, _, **following):
        time_conv = f"{name}.time_conv"
        if (w := weights.get(f"{time_conv}.weight")) is not None and not histories:
            updated[time_conv] = jaxconv.initial_history(x, w)  # The first frame never enters it.
        elif w is not None:  # The two halves of its channels are two frames.
            halves = jnp.split(conv(time_conv, x)[0], 2, axis=-1)
            x = jnp.stack(halves, axis=2).reshape(len(x), -1, *x.shape[2:])
        return conv(f"{name}.resample.1", x, **following)

    def norm_of(name):
        """Returns the options for the norm that a module starts with. An upsampler has none."""
        if "attentions" in name:
            return {"norm": f"{name}.norm.gamma", "activation": None}
        return {"norm": f"{name}.norm1.gamma"}

    modules = wan_checkpoint.modules(weights)
    norms = [*map(norm_of, modules), {"norm": "norm_out.gamma", "keep": False}]
    x = jnp.moveaxis(latents, 1, -1).astype(weights["conv_in.weight"].dtype)
    x, normed = conv("conv_in", conv("post_quant_conv", x)[0], **norms[0])
    for name, following in zip(modules, norms[1:], strict=True):
        kind = {"resnets": block, "attentions": attention, "upsamplers": upsample}
        x, normed = kind[name.split(".")[-2]](name, x, normed, **following)
    return jnp.moveaxis(conv("conv_out", normed)[0].clip(-1, 1), -1, 1), updated


def stream(weights, latents, implementation=None, accumulate="fast"):
    """Yields the frames of each latent frame in turn."""
    histories = {}
    for index in range(latents.shape[2]):
        chunk = latents[:, :, index : index + 1]
        frames, histories = decode_chunk(weights, histories, chunk, implementation, accumulate)
        yield frames


def decode(weights, latents, implementation=None, accumulate="fast"):
    return jnp.concatenate(list(stream(weights, latents, implementation, accumulate)), axis=2)


def decode_file(model, source, target, dtype="float32", implementation=None, accumulate="fast"):
    if pathlib.Path(target).exists():
        raise ValueError(f"{target} already exists; remove it, or name another file.")
    latents = wan_checkpoint.read_latents(source)
    weights = wan_checkpoint.load(model, dtype)
    channels = weights["post_quant_conv.weight"].shape[-2]
    if latents.shape[1] != channels:
        raise ValueError(f"{source} has shape {latents.shape}; pass (N, {channels}, T, H, W).")
    video, done = None, 0
    chunks = stream(weights, latents, implementation, accumulate)
    for frames in console.progress(chunks, total=latents.shape[2], unit="latent"):
        if video is None:
            step = 2 ** sum(name.endswith("time_conv.weight") for name in weights)
            shape = (*frames.shape[:2], 1 + step * (latents.shape[2] - 1), *frames.shape[3:])
            video = np.lib.format.open_memmap(target, "w+", np.float32, shape)
        video[:, :, done : done + frames.shape[2]] = frames
        done += frames.shape[2]
    video.flush()


def main(argv=None):
    parser = console.Parser(description=__doc__)
    parser.add_argument("latents", help="a .npy file to read")
    parser.add_argument("frames", help="a .npy file to create")
    parser.add_argument("--model", default=wan_checkpoint.PUBLISHED, help="a folder or hub name")
    dtypes = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", default="float32", choices=dtypes, help="the layers' dtype")
    parser.add_argument("--implementation", help="the convolutions' implementation")
    parser.add_winograd()
    options = parser.parse(argv)
    console.quiet_libraries()
    files = options.latents, options.frames
    accumulate = "winograd" if options.winograd else "fast"
    try:
        decode_file(options.model, *files, options.dtype, options.implementation, accumulate)
    except (NotImplementedError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
