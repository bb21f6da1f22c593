"""Records a LightningModule as it is fitted."""

import lightning
import torch
from torch import nn

import layerscope
from layerscope.callbacks import LightningCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))

    def training_step(self, x, index):
        return nn.functional.mse_loss(self.net(x), x[:, :1].sin())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
callback = LightningCallback()
trainer = lightning.Trainer(
    max_epochs=2, callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(1024, 16), batch_size=32))

run = layerscope.open_run(callback.path)
print(run.stats("grad", "net.0.weight")[["step", "norm"]].tail())
