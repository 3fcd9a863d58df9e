"""A plain PyTorch loop on scikit-learn's digits that prints nothing: plain.py EPOCHS."""

import sys

import torch
from digits import loaders, network

model = network()
optimizer = torch.optim.Adam(model.parameters())
training, held_out = loaders()
best = 0
epochs = int(sys.argv[1])
for _ in range(epochs):
    for images, labels in training:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum() for images, labels in held_out)
    if right > best:
        best = right
        torch.save(model.state_dict(), "best.pt")
