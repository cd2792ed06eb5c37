"""Small Lightning jobs."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from composer_fx.integrations.lightning import TransformCallback

from .jobs import create_model, create_rows


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = create_model().train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def create_loader(count=8, batch_size=2):
    """Gives each rank rows of its own. Lightning's sampler would shuffle a resumed epoch differently."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return DataLoader(create_rows(count * (rank + 1))[-count:], batch_size, generator=torch.Generator())


class EpochSeed(lightning.Callback):
    """Lightning doesn't save the state of the random number generators."""

    def on_train_epoch_start(self, trainer, pl_module):
        torch.manual_seed(trainer.current_epoch)


def create_trainer(directory, algorithms, module=None, **overrides):
    checkpointing = ModelCheckpoint(directory, "{step}", save_top_k=-1, enable_version_counter=False)
    options = {
        "max_steps": 6,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "logger": False,
        "use_distributed_sampler": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "callbacks": [EpochSeed(), checkpointing, *([TransformCallback(algorithms, module)] if algorithms else [])],
    }
    return lightning.Trainer(**options | overrides)


def fit_module(module, directory, algorithms, checkpoint=None, **overrides):
    trainer = create_trainer(directory, algorithms, **overrides)
    trainer.fit(module, create_loader(), create_loader(2), ckpt_path=checkpoint)
    return trainer
