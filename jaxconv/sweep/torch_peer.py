"""Times PyTorch for a benchmark. It runs as a script, and imports neither JAX nor jaxconv.

Each line of input is a JSON request, which gets one line in reply. A request with a "layer"
prepares it for its dtype; one without returns the seconds that a call of that layer takes.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

Layer = dict[str, Any]  # This file may run in a Python that has no `type` statement.
F = torch.nn.functional
SAMPLE_SECONDS = 0.05


def convolve(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, layer: Layer
) -> torch.Tensor:
    axes = layer["axes"]
    rank = len(axes)
    built_in = [axis["mode"] == "zeros" and axis["low"] == axis["high"] >= 0 for axis in axes]
    options = {
        "stride": [axis["stride"] for axis in axes],
        "padding": [axis["low"] * own for axis, own in zip(axes, built_in, strict=True)],
        "dilation": [axis["dilation"] for axis in axes],
        "groups": layer["groups"],
    }

    def pad(x: torch.Tensor, sign: int) -> torch.Tensor:
        for index, axis in enumerate(axes):
            if not built_in[index]:
                amounts, at = [0] * 2 * rank, 2 * (rank - 1 - index)  # The last axis comes first.
                amounts[at : at + 2] = sign * axis["low"], sign * axis["high"]
                x = F.pad(x, amounts, "constant" if axis["mode"] == "zeros" else axis["mode"])
        return x

    if layer["transposed"]:
        return pad(getattr(F, f"conv_transpose{rank}d")(x, w, bias, **options), -1)
    return getattr(F, f"conv{rank}d")(pad(x, 1), w, bias, **options)


def normalize(x: torch.Tensor, gamma: torch.Tensor, norm: Layer) -> torch.Tensor:
    x = x.movedim(1, -1)
    if norm["clamp"]:
        x = F.normalize(x, dim=-1, eps=norm["eps"]) * (len(gamma) ** 0.5 * gamma)
    else:
        x = F.rms_norm(x, gamma.shape, gamma, norm["eps"])
    return x.movedim(-1, 1)


def activate(name: str, z: torch.Tensor, *parameter: float) -> torch.Tensor:
    if name == "snake":
        return z + torch.sin(parameter[0] * z) ** 2 / parameter[0]
    return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(z, *parameter)


def input_shapes(layer: Layer) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    if layer["norm"]:
        shapes["gamma"] = (layer["norm"]["channels"],)
        if layer["norm"]["beta_dtype"]:
            shapes["beta"] = shapes["gamma"]
    if "axes" not in layer:
        return shapes | {"x": (layer["rows"], *shapes["gamma"], *layer["spanned"])}
    whole, grouped = layer["out_channels"], layer["in_channels"]
    if layer["transposed"]:
        whole, grouped = grouped, whole
    shapes["x"] = (layer["batch"], layer["in_channels"], *layer["sizes"])
    shapes["w"] = (whole, grouped // layer["groups"], *(axis["kernel"] for axis in layer["axes"]))
    return shapes | ({"bias": (layer["out_channels"],)} if layer["bias"] else {})


def prepare(
    layer: Layer, dtype: str, device: str, backward: bool, last: bool
) -> Callable[[], None]:
    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.randn(shape, device=device).to(getattr(torch, dtype))
        if last and len(shape) > 3:
            memory_format = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
            values = values.contiguous(memory_format=memory_format)
        return values.requires_grad_(backward)

    inputs = {name: tensor(shape) for name, shape in input_shapes(layer).items()}

    def forward() -> torch.Tensor:
        y = inputs["x"]
        if "w" in inputs:
            y = convolve(y, inputs["w"], inputs.get("bias"), layer)
        if "residual" in inputs:
            y = y + inputs["residual"]
        if (norm := layer["norm"]) and norm["groups"]:
            y = F.group_norm(y, norm["groups"], inputs["gamma"], inputs.get("beta"), norm["eps"])
        elif norm:
            y = normalize(y, inputs["gamma"], layer["norm"])
        if layer["activation"]:
            y = activate(layer["activation"], y, *layer["parameter"])
        return y

    cotangent = tensor(forward().shape).detach()
    if layer.get("residual"):
        inputs["residual"] = tensor(cotangent.shape)

    def call() -> None:
        y = forward()
        if backward:
            torch.autograd.grad(y, list(inputs.values()), cotangent)
        if device == "cuda":
            torch.cuda.synchronize()

    return call


def seconds_per_call(call: Callable[[], None]) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS or not calls:
        call()
        calls += 1
    return elapsed / calls


def main() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print(json.dumps({"value": [torch.__version__, torch.cuda.is_available()]}), flush=True)
    layers = {}
    for request in map(json.loads, sys.stdin):
        try:
            if "layer" in request:  # PyTorch gets whichever memory format is faster for it.
                calls = [prepare(**request, last=last) for last in (False, True)]
                layers[request["dtype"]] = min(
                    calls, key=lambda call: min(seconds_per_call(call) for _ in range(2))
                )
            reply: dict[str, float | str] = {"value": seconds_per_call(layers[request["dtype"]])}
        except (AttributeError, RuntimeError, ValueError, MemoryError) as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
