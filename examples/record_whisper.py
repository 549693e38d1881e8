"""Records the output of Whisper's convolutions in PyTorch for a chirp. It needs transformers.

python -m examples.record_whisper
"""

import pathlib

import numpy as np
import torch
import transformers

MODEL, RATE = "openai/whisper-tiny", 16000

if __name__ == "__main__":
    time = np.arange(2 * RATE) / RATE
    sound = np.sin(2e3 * np.pi * time**2) / 4 + np.random.default_rng(0).normal(0, 0.01, len(time))
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(MODEL)
    features = extractor(sound, sampling_rate=RATE, padding="longest", return_tensors="pt")
    mels, gelu = features.input_features, torch.nn.functional.gelu
    encoder = transformers.WhisperModel.from_pretrained(MODEL).encoder
    with torch.no_grad():
        output = gelu(encoder.conv2(gelu(encoder.conv1(mels))))
    path = pathlib.Path(__file__).with_name("whisper_chirp.npz")
    np.savez_compressed(path, mels=mels.numpy(), output=output.numpy())
