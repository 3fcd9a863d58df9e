"""Train a small neural network to tell two spirals apart, with only the standard library.

An ordinary script: it prints a line per epoch and saves its weights to --out.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path


def spirals(count, rng):
    points = []
    for index in range(count):
        label, radius = index % 2, rng.uniform(0.1, 1)
        angle = 7 * radius + math.pi * label + rng.gauss(0, 0.25)
        points.append((radius * math.cos(angle), radius * math.sin(angle), label))
    return points


class Network:
    """One tanh layer and a logistic output."""

    def __init__(self, width, rng):
        self.hidden = [[rng.gauss(0, 3), rng.gauss(0, 3), rng.gauss(0, 1)] for _ in range(width)]
        self.output = [rng.gauss(0, 0.1) for _ in range(width)]

    def forward(self, x, y):
        activations = [math.tanh(wx * x + wy * y + bias) for wx, wy, bias in self.hidden]
        score = sum(w * a for w, a in zip(self.output, activations))  # noqa: B905 (Python 3.9)
        return activations, (1 + math.tanh(score / 2)) / 2

    def learn(self, x, y, label, rate):
        activations, chance = self.forward(x, y)
        step = rate * (chance - label)
        for unit, activation in enumerate(activations):
            back = step * self.output[unit] * (1 - activation * activation)
            self.output[unit] -= step * activation
            weights = self.hidden[unit]
            weights[0] -= back * x
            weights[1] -= back * y
            weights[2] -= back
        return -math.log(max(chance if label else 1 - chance, 1e-12))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=250)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--out", type=Path, default=Path("model.json"))
    parser.add_argument("--pace", type=float, default=0, help="least seconds for each epoch")
    args = parser.parse_args()

    rng = random.Random(0)
    training, held_out = spirals(4000, rng), spirals(500, rng)
    network = Network(64, rng)
    for epoch in range(1, args.epochs + 1):
        began = time.monotonic()
        rng.shuffle(training)
        loss = sum(network.learn(*point, args.lr) for point in training) / len(training)
        right = sum((network.forward(x, y)[1] > 0.5) == label for x, y, label in held_out)
        time.sleep(max(0, began + args.pace - time.monotonic()))
        print(f"Epoch {epoch}/{args.epochs}  loss {loss:.4f}  accuracy {right / len(held_out):.3f}")
    args.out.write_text(json.dumps(vars(network)))
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
