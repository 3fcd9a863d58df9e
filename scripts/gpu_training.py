"""The training that check_gpu.py puts through ecosched: python gpu_training.py DEVICE [STEPS]

Without STEPS, an epoch's, it prints PyTorch's version and how many steps it takes in a second.
"""

import sys
import time

import torch
from torch import nn

device = sys.argv[1]
width = 2048 if device == "cuda" else 128
model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(width, width), nn.GELU())))
model, inputs = model.to(device), torch.randn(width, width, device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
    return loss.item()


if len(sys.argv) > 2:
    for epoch in range(40):
        print(f"Epoch {epoch + 1}/40 loss {train(int(sys.argv[2])):.4f}")
    torch.save(model.state_dict(), "model.pt")
else:
    train(5)
    began_s = time.monotonic()
    train(30)
    print(torch.__version__, 30 / (time.monotonic() - began_s))
