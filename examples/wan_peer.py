"""diffusers' Wan 2.1 VAE with random weights, for a Python that has PyTorch and diffusers.

  python examples/wan_peer.py record tests/fixtures/wan_vae

saves a narrow model, its output for five latent frames, and its gradients. With `serve`, it
saves a full-width model, and then decodes each .npy file that a line of its input names.
"""

import pathlib
import sys
import time

import diffusers
import numpy as np
import torch

GRADIENTS = ("conv_out.weight", "norm_out.gamma", "up_blocks.2.upsamplers.0.resample.1.weight")
GRADIENTS += ("up_blocks.0.upsamplers.0.time_conv.bias", "mid_block.attentions.0.proj.weight")


def random_model(**sizes):
    torch.manual_seed(0)
    model = diffusers.AutoencoderKLWan(**sizes).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # They start as ones, which would hide a mix-up.
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def record(folder):
    model = random_model(base_dim=1, decoder_base_dim=4).half()  # To keep the file small.
    model.save_pretrained(folder)
    latents = torch.randn(1, 16, 5, 2, 3, requires_grad=True)
    frames = model.float().decode(latents).sample
    frames.square().sum().backward()
    arrays = {f"gradient of {name}": model.decoder.get_parameter(name).grad for name in GRADIENTS}
    arrays |= {"latents": latents, "frames": frames, "gradient of latents": latents.grad}
    np.savez(folder / "decoded.npz", **{name: a.detach().numpy() for name, a in arrays.items()})


@torch.inference_mode()
def serve(folder):
    model = random_model(base_dim=1, decoder_base_dim=96)
    model.save_pretrained(folder)
    print(f"diffusers {diffusers.__version__}, PyTorch {torch.__version__}", flush=True)
    for line in sys.stdin:
        latents, start = torch.from_numpy(np.load(line.strip())), time.perf_counter()
        frames = model.decode(latents).sample
        seconds = time.perf_counter() - start
        np.save(folder / "frames.npy", frames.numpy())
        print(seconds, flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", folder]:
            record(pathlib.Path(folder))
        case ["serve", folder]:
            serve(pathlib.Path(folder))
        case _:
            sys.exit(__doc__)
