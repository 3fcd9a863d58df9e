"""Lightning with its default bar, logger and checkpoints: with_lightning.py EPOCHS."""

import sys

import lightning
import torch
from digits import loaders, network


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(
            self.network(batch[0]), batch[1], label_smoothing=0.1
        )

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.Trainer(max_epochs=int(sys.argv[1])).fit(Classifier(), *loaders())
