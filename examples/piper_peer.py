"""Runs Piper in onnxruntime. It needs onnxruntime, onnx and huggingface_hub, and no JAX.

python examples/piper_peer.py record    Records the latents and the audio of one sentence.
python examples/piper_peer.py serve     Times the decoder on each file of latents named on stdin.
"""

import json
import os
import pathlib
import sys
import time

import huggingface_hub
import numpy as np
import onnx
import onnxruntime

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "This voice is streamed, one small chunk at a time."
PHONEMES = "ðɪs vˈɔɪs ɪz stɹˈiːmd, wˈʌn smˈɔːl tʃˈʌŋk æɾə tˈaɪm."  # noqa: RUF001


def load():
    """Returns the voice, and the name of its decoder's input."""
    model = onnx.load(huggingface_hub.hf_hub_download(REPOSITORY, VOICE))
    (first,) = (node for node in model.graph.node if "dec.conv_pre.weight" in node.input)
    return model, first.input[0]


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def latents_type(name):
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 192, "frames"])


def record():
    model, name = load()
    model.graph.output.append(latents_type(name))
    with open(huggingface_hub.hf_hub_download(REPOSITORY, f"{VOICE}.json"), "rb") as file:
        config = json.load(file)
    symbols = "^_" + "_".join(PHONEMES) + "_$"
    ids = [config["phoneme_id_map"][symbol][0] for symbol in symbols]
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)])}
    audio, latents = session(model).run(None, inputs | {"scales": np.float32(scales)})
    path = pathlib.Path(__file__).with_name("piper_sentence.npz")
    np.savez_compressed(path, latents=latents, audio=audio.ravel())


def serve():
    model, name = load()
    model.graph.value_info.append(latents_type(name))
    decoder = session(onnx.utils.Extractor(model).extract_model([name], ["output"]))
    print(f"onnxruntime {onnxruntime.__version__}", flush=True)
    for line in sys.stdin:
        inputs = {name: np.load(line.strip())}
        start = time.perf_counter()
        decoder.run(None, inputs)
        seconds = time.perf_counter() - start
        time.sleep(0.1)  # Its threads spin after a run, which would slow the next contender.
        print(seconds, flush=True)


if __name__ == "__main__":
    commands = {"record": record, "serve": serve}
    sys.exit(commands[sys.argv[1]]() if sys.argv[1:] and sys.argv[1] in commands else __doc__)
