"""The UCI optical digits (Alpaydin and Kaynak) that scikit-learn ships, and a network for them."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loaders():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    images, labels = nn.functional.interpolate(images, size=12), torch.tensor(digits.target)
    return (
        DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=32, shuffle=True),
        DataLoader(TensorDataset(images[1400:], labels[1400:]), batch_size=64),
    )


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 128, 3, padding=1), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(4), nn.Flatten(), nn.Linear(128 * 16, 10)),
    )
