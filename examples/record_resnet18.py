"""Records PyTorch's logits for the default photograph, in a Python that has timm.

python -m examples.record_resnet18
"""

import pathlib

import numpy as np
import timm
import torch

from examples import photograph

if __name__ == "__main__":
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with torch.no_grad():
        logits = model(torch.from_numpy(photograph.load()))[0].numpy()
    np.save(pathlib.Path(__file__).with_name("resnet18_logits.npy"), logits)
