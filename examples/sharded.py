"""Train a small transformer whose weights are sharded over the ranks, with PyTorch's FSDP.

    ecosched submit torchrun --standalone --nproc-per-node 2 examples/sharded.py

It learns to predict the next byte of Python's own manual. It runs on CPUs, or on one GPU a rank.
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CONTEXT = 64


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, text):
        hidden = self.bytes(text) + self.places(torch.arange(CONTEXT, device=text.device))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--out", type=Path, default=Path("sharded.pt"))
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    torch.manual_seed(0)
    model = Model(args.width)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)

    text = torch.tensor(list("".join(topics.values()).encode()[:400_000]))
    passages = TensorDataset(text.unfold(0, CONTEXT + 1, CONTEXT))
    sampler = DistributedSampler(passages)
    batches = DataLoader(passages, batch_size=16, sampler=sampler)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for (passage,) in batches:
            passage = passage.to(device)
            loss = nn.functional.cross_entropy(model(passage[:, :-1]).mT, passage[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    if distributed.get_rank() == 0:
        torch.save(weights, args.out)
        print(f"Final loss {loss.item():.3f}; saved {args.out}")
    distributed.destroy_process_group()
    # Gloo's threads outlive the group, and abort Python if it exits while they still free tensors.
    time.sleep(0.5)


if __name__ == "__main__":
    main()
