import zipfile

import torch
from torch import nn

import layerscope

# PyTorch 2.6 has no such argument, and saves alone where there is no process group.
ALONE = {"no_dist": True} if torch.__version__ >= "2.7" else {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.rnn, self.norm = nn.Linear(2, 2), nn.LSTM(2, 2), nn.BatchNorm1d(2)
        self.shift = torch.rand(2)

    def forward(self, x):
        return self.norm(self.rnn(self.fc(x) + self.shift)[0])


class Trap:
    """Creates the file ``ran`` if it is unpickled."""

    def __init__(self, folder):
        self.file = str(folder / "ran")

    def __reduce__(self):
        return open, (self.file, "w")


def rewrite(path, members, compression=zipfile.ZIP_STORED):
    """Replace or add members of an archive, which are named without its top folder."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        old = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (old | {f"{root}/{k}": data for k, data in members.items()}).items():
            archive.writestr(name, data)


def assert_like(source, reference):
    result = layerscope.compare(source, reference)
    assert result.passed, result
    assert set(result.table["status"]) == {"identical"}
