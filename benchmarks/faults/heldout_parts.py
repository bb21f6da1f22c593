"""Models and loops for the held-out cases, which were written without sight of the rules."""

import torch
import transformers as hf
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.faults.parts import VOCAB, cross_entropy, digits, fit, sample, text

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    config = hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=16, **TOKENS)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **TOKENS))


def bert():
    config = hf.BertConfig(vocab_size=VOCAB, max_position_embeddings=16, **SIZES)
    return hf.BertForMaskedLM(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def vit():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **SIZES)
    return hf.ViTForImageClassification(config)


class BasicBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 12, 3, stride=2, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(12)
        self.blocks = nn.Sequential(BasicBlock(12), BasicBlock(12))
        self.fc = nn.Linear(192, 10)

    def forward(self, x):
        return self.fc(self.blocks(F.relu(self.bn(self.stem(x)))).flatten(1))


class PlainCNN(nn.Module):
    """No normalisation layers, and functional activations."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 12, 3)
        self.conv2 = nn.Conv2d(12, 24, 3, stride=2)
        self.fc = nn.Linear(96, 10)

    def forward(self, x):
        return self.fc(F.relu(self.conv2(F.relu(self.conv1(x)))).flatten(1))


class Chain(nn.Module):
    """Linear layers with one functional activation between them."""

    def __init__(self, *widths, act=F.gelu):
        super().__init__()
        self.act = act
        self.layers = nn.ModuleList(map(nn.Linear, widths[:-1], widths[1:]))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.act(layer(x))
        return self.layers[-1](x)


class RowReader(nn.Module):
    """Reads an image one row at a time."""

    def __init__(self, cell):
        super().__init__()
        self.project = nn.Linear(8, 24)
        self.rnn = cell(24, 32, batch_first=True)
        self.drop = nn.Dropout(0.2)
        self.out = nn.Linear(32, 10)

    def forward(self, x):
        return self.out(self.drop(self.rnn(self.project(x.view(-1, 8, 8)))[0][:, -1]))


def images():
    x, y = digits()
    return x.view(-1, 1, 8, 8), y


def adam(model, lr=3e-3, **options):
    return optim.Adam(model.parameters(), lr=lr, **options)


def next_token(model, size=8):
    def loss_at(step):
        x, y = sample(text(), step, size)
        return cross_entropy(model(input_ids=x, use_cache=False).logits, y)

    return loss_at


def masked_token(model, size=8):
    def loss_at(step):
        x, _ = sample(text(), step, size)
        return model(input_ids=x.masked_fill(torch.rand(x.shape) < 0.2, 3), labels=x).loss

    return loss_at


def continuation(model):
    def loss_at(step):
        x, _ = sample(text(), step, 8)
        return model(input_ids=x[:, :8], labels=x[:, 8:].contiguous(), use_cache=False).loss

    return loss_at


def image_class(model, size=32, change=lambda step, x: x):
    def loss_at(step):
        x, y = sample(images(), step, size)
        out = model(change(step, x))
        return cross_entropy(getattr(out, "logits", out), y)

    return loss_at


def with_event(loss_at, when, event):
    """Run `event`, without gradients, just before the forward pass of step `when`."""

    def changed(step):
        if step == when:
            with torch.no_grad():
                event()
        return loss_at(step)

    return changed


def warm_up(model, loss_at, steps=40):
    """Train before any recorder is attached."""
    optimizer = adam(model, 5e-3)
    for step in range(steps):
        loss_at(10_000 + step).backward()
        optimizer.step()
        optimizer.zero_grad()


def train(attach, model, loss_at, steps=50, lr=3e-3):
    fit(attach, model, adam(model, lr), loss_at, steps)
