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

F = torch.nn.functional
SAMPLE_SECONDS = 0.05


def prepare(layer: Any, dtype: str, device: str, backward: bool, last: bool) -> Callable[[], None]:
    axes = layer["axes"]
    rank = len(axes)
    memory_format = {2: torch.channels_last, 3: torch.channels_last_3d}.get(rank) if last else None

    def tensor(*shape: int) -> Any:
        values = torch.randn(shape, device=device).to(getattr(torch, dtype))
        if memory_format and len(shape) > 1:
            values = values.contiguous(memory_format=memory_format)
        return values.requires_grad_(backward)

    def each(key: str) -> list[int]:
        return [axis[key] for axis in axes]

    built_in = [axis["mode"] == "zeros" and axis["low"] == axis["high"] >= 0 for axis in axes]
    inputs = {
        "x": tensor(layer["batch"], layer["in_channels"], *each("size")),
        "w": tensor(
            layer["out_channels"], layer["in_channels"] // layer["groups"], *each("kernel")
        ),
    }
    if layer["bias"]:
        inputs["bias"] = tensor(layer["out_channels"])

    def forward() -> Any:
        x = inputs["x"]
        for index, axis in enumerate(axes):
            if not built_in[index]:
                amounts = [0] * 2 * rank  # F.pad starts from the last axis.
                amounts[2 * (rank - 1 - index) : 2 * (rank - index)] = axis["low"], axis["high"]
                x = F.pad(x, amounts, "constant" if axis["mode"] == "zeros" else axis["mode"])
        own = [low * allowed for low, allowed in zip(each("low"), built_in, strict=True)]
        y = getattr(F, f"conv{rank}d")(
            x,
            inputs["w"],
            inputs.get("bias"),
            each("stride"),
            own,
            each("dilation"),
            layer["groups"],
        )
        if "residual" in inputs:
            y = y + inputs["residual"]
        if activation := layer["activation"]:
            slope = [activation["negative_slope"]] * (activation["name"] == "leaky_relu")
            y = getattr(F, activation["name"])(y, *slope)
        return y

    cotangent = tensor(*forward().shape).detach()
    if layer["residual"]:
        inputs["residual"] = tensor(*cotangent.shape)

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
            reply: Any = {"value": seconds_per_call(layers[request["dtype"]])}
        except (RuntimeError, ValueError, MemoryError) as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
