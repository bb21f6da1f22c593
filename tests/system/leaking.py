"""Trains once for each named fault, in a process whose memory no other test moves."""

import sys

import torch

import layerscope

# The heap is trimmed every 32 MB, so the curve has teeth, and the leak must span many of them.
STEPS, ONSET = 240, 40


def train(folder, fault):
    model = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x, kept = torch.randn(640, 8), []
    with layerscope.watch(model, optimizer, path=f"{folder}/{fault}", quiet=True) as rec:
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1]).square().mean()
            leaks = fault == "graphs" and step >= ONSET
            loss.backward(retain_graph=leaks)
            optimizer.step()
            rec.log(loss=loss)
            kept.append(loss if leaks else loss.item())
            if fault == "jump" and step == ONSET:
                kept.append(torch.ones(50_000_000))


if __name__ == "__main__":
    for fault in sys.argv[2:]:
        train(sys.argv[1], fault)
