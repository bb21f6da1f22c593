"""Plants one change in a copy of a model, and checks that compare_models names its layer.

A change that goes unnamed counts as a miss if it is clearly larger than rounding: if, on the
reference's own inputs, it moves its layer's fp32 output by more than four of the target's epsilons.
"""

import copy
import sys

import torch
import transformers
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import layerscope

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TEXT = "The lighthouse keeper counted the ships, and wrote each name in a small green book."


class Cancelling(nn.Module):
    """The same layer on paper, but its input passes through a large offset."""

    def __init__(self, layer):
        super().__init__()
        self.__dict__.update(layer.__dict__)
        self.compute = type(layer).forward

    def forward(self, x):
        return self.compute(self, (x + 300) - 300)


def swap(make):
    return lambda model, path: model.set_submodule(path, make(model.get_submodule(path)))


def assign(name, value):
    return lambda model, path: setattr(model.get_submodule(path), name, value)


def transpose(model, path):
    weight = model.get_submodule(path).weight
    weight.data = weight.data.transpose(0, 1).contiguous()


def drop_bias(model, path):
    model.get_submodule(path).bias.data.zero_()


def language_model():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    block = "transformer.h.{}".format
    changes = {
        "ReLU for GELU": (block("2.mlp.act"), swap(lambda _: nn.ReLU())),
        "exact GELU for tanh GELU": (block("2.mlp.act"), swap(lambda _: nn.GELU())),
        "norm eps 1e-6 for 1e-5": (block("0.ln_1"), assign("eps", 1e-6)),
        "norm eps 1e-2 for 1e-5": (block("0.ln_1"), assign("eps", 1e-2)),
        "transposed square weight": (block("3.attn.c_proj"), transpose),
        "dropped bias": (block("2.mlp.c_proj"), drop_bias),
        "attention scale 1/7 for 1/8": (block("4.attn"), assign("scaling", 1 / 7)),
        "cancellation": (block("5.mlp.act"), swap(Cancelling)),
    }
    return model, inputs, changes


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm2(self.conv2(self.act(self.norm1(self.conv1(x)))))
        out += x
        return self.act(out)


def cnn():
    """A residual network, trained briefly on handwritten digits."""
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), Residual(16), nn.MaxPool2d(2), Residual(16)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in torch.randint(len(labels), (100, 32)):
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    changes = {
        "SiLU for GELU": ("1", swap(lambda _: nn.SiLU())),
        "norm eps 1e-3 for 1e-5": ("2.norm1", assign("eps", 1e-3)),
        "transposed square weight": ("4.conv1", transpose),
        "dropped bias": ("7", drop_bias),
        "cancellation": ("1", swap(Cancelling)),
    }
    return model.eval(), {"input": images[:16]}, changes


@torch.no_grad()
def size_of_change(changed, reference, inputs, path):
    """Nothing before the layer differs, so plain runs give it the same inputs."""
    outputs = []
    for model in (changed, reference):
        with model.get_submodule(path).register_forward_hook(
            lambda _, __, out: outputs.append((out[0] if isinstance(out, tuple) else out).clone())
        ):
            model(**inputs)
    return float((outputs[0] - outputs[1]).norm() / outputs[1].norm())


def cell(target, reference, inputs, path, size):
    """Return the table's entry, and whether it is right."""
    result = layerscope.compare_models(target, reference, inputs)
    if result.passed:
        noticeable = size > 4 * torch.finfo(next(target.parameters()).dtype).eps
        return (
            f"{'MISSED' if noticeable else 'passes'} ({result.table.excess.max():.1f})",
            not noticeable,
        )
    failed = result.table[~result.table.passed]
    if set(failed.layer) != {path}:
        return f"WRONG: {sorted(set(failed.layer))} ({failed.excess.max():.1f})", False
    return f"named ({failed.excess.iloc[0]:,.0f})", True


def main():
    print(f"| Model | Change | Size in fp32 | {' | '.join(DTYPES)} |\n{'|---' * 6}|")
    misses = 0
    for title, build in {"CNN": cnn, "distilgpt2": language_model}.items():
        reference, inputs, changes = build()
        for name, (path, plant) in ({"none": (None, None)} | changes).items():
            changed, size = copy.deepcopy(reference), 0.0
            if plant:
                plant(changed, path)
                size = size_of_change(changed, reference, inputs, path)
            cells = [
                cell(copy.deepcopy(changed).to(dtype), reference, inputs, path, size)
                for dtype in DTYPES.values()
            ]
            misses += sum(not right for _, right in cells)
            entries = " | ".join(text for text, _ in cells)
            print(f"| {title} | {name} | {size:.2g} | {entries} |", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
