"""Times the default "xla" path and the native preset beside plain `lax`, on models' layers.

python -m benchmarks.against_lax RECORD SECONDS [CONFIG ...]

It appends a line of JSON to RECORD for each timing, and skips the layers that are there. It starts
no layer after SECONDS.
"""

import dataclasses
import json
import pathlib
import sys
import time

import jax

import jaxconv
from jaxconv.sweep import benchmark, config, peers

MODELS = ("wan_full", "resnet18", "hifigan", "whisper")
ROUNDS = 5


def model_layers(models=MODELS):
    """Returns each layer by name, in bfloat16, with an activation that widens the cotangent."""
    layers = {}
    for model in models:
        for case in config.load(model):
            if hasattr(case, "kernel") and case.layout == "channels_last":
                layer = dataclasses.replace(case, dtype="bfloat16", activation="leaky_relu")
                layers.setdefault(layer.spec(), (f"{model} {case.name.split(' dtype')[0]}", layer))
    return dict(layers.values())


def measure(layer):
    """Yields the median seconds of each contender, forward and then with gradients."""
    keys = iter(jax.random.split(jax.random.key(0), len(layer.shapes())))
    arrays = jax.tree.map(lambda s: jax.random.normal(next(keys), s.shape, s.dtype), layer.shapes())
    functions = {
        "lax": peers.plain_lax(layer.spec()),
        "preset": layer.function("xla", numerics=jaxconv.Numerics.preset("native")),
        "default": layer.function("xla"),
    }
    for backward in (False, True):
        timers = {n: benchmark.compiled_timer(f, arrays, backward)[0] for n, f in functions.items()}
        yield {"backward": backward, "seconds": benchmark.interleaved_medians(timers, ROUNDS)}


def main(record, seconds, *models):
    layers, end = model_layers(models or MODELS), time.monotonic() + float(seconds)
    record = pathlib.Path(record)
    record.touch()
    done = {json.loads(line)["layer"] for line in record.read_text().splitlines()}
    # The layers that matter most come first, in case the time runs out.
    for name in sorted(layers, key=lambda name: -(layers[name].flop_share or 0)):
        if name in done or time.monotonic() > end:
            continue
        for row in list(measure(layers[name])):
            row |= {"layer": name, "device": jax.devices()[0].device_kind, "jax": jax.__version__}
            with record.open("a") as file:
                print(json.dumps(row), file=file)
            times = row["seconds"]
            ratios = (f"{n} {times['lax'] / times[n]:.2f}x lax" for n in ("preset", "default"))
            print(name, "with gradients:" if row["backward"] else "forward:", *ratios, flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
