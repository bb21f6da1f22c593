"""The samples of the loss and data records arrive late from a device, and training goes on."""

import threading

import torch
from torch import nn

import layerscope
from layerscope._record.torch.wiring import batches


def wiring_events(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, path=path, quiet=True):
        for _ in range(20):
            optimizer.zero_grad()
            x, y = torch.randn(16, 4), torch.randint(3, (16,))
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    events = layerscope.open_run(path).sql(
        "select * from events where type in ('data', 'operations')"
    )
    return sorted(zip(events["step"], events["type"], events["data"], strict=True))


def test_the_training_thread_waits_for_none_and_the_records_are_the_same(tmp_path, monkeypatch):
    expected = wiring_events(tmp_path / "host")
    copy_part, waiters = batches.copy_part, set()

    def late(tensor, index):
        part = copy_part(tensor, index)
        # Inputs that stay on the host must survive until their targets have come.
        if part.shape == (16, 4):
            return part
        return lambda: waiters.add(threading.current_thread()) or part

    monkeypatch.setenv("LAYERSCOPE_DEVICE_PATH", "1")
    monkeypatch.setattr(batches, "copy_part", late)
    assert wiring_events(tmp_path / "device") == expected
    assert {kind for _, kind, _ in expected} == {"data", "operations"}
    assert waiters and threading.current_thread() not in waiters
