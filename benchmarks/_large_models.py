"""GPT-2 124M and Llama 7B in bfloat16, each with a training step, for the GPU benchmarks."""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width, heads, is_llama):
        super().__init__()
        self.heads = heads
        widths = [width] * 3 if is_llama else [3 * width]
        self.inputs = nn.ModuleList(nn.Linear(width, each, not is_llama) for each in widths)
        self.output = nn.Linear(width, width, not is_llama)

    def forward(self, x, turns):
        parts = [part for layer in self.inputs for part in layer(x).split(x.size(-1), -1)]
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if turns is not None:
            q, k = (t * turns[0] + t.roll(t.size(-1) // 2, -1) * turns[1] for t in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.act, self.down = nn.SiLU(), nn.Linear(hidden, width, False)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, heads, hidden, is_llama):
        super().__init__()
        norm = nn.RMSNorm if is_llama else nn.LayerNorm
        self.norm1, self.attention = norm(width), Attention(width, heads, is_llama)
        self.norm2 = norm(width)
        if is_llama:
            self.mlp = GatedMlp(width, hidden)
        else:
            self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x, turns):
        x = x + self.attention(self.norm1(x), turns)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, vocabulary, context, depth, width, heads, hidden, is_llama):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = None if is_llama else nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, hidden, is_llama) for _ in range(depth))
        self.norm = (nn.RMSNorm if is_llama else nn.LayerNorm)(width)
        self.head = nn.Linear(width, vocabulary, False)
        self.turns = None
        if is_llama:
            half = width // heads // 2
            angles = torch.arange(context)[:, None] * 1e4 ** -(torch.arange(half) / half)
            cos, sin = angles.cos(), angles.sin()
            self.turns = torch.cat([cos, cos], 1).bfloat16(), torch.cat([-sin, sin], 1).bfloat16()
        else:
            self.tokens.weight = self.head.weight

    def forward(self, ids):
        x = self.tokens(ids)
        if self.places is not None:
            x = x + self.places(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


# The batch size, then the arguments of `Decoder`.
SHAPES = {
    "gpt2": (16, 50257, 1024, 12, 768, 12, 3072, False),
    "llama": (1, 32000, 4096, 32, 4096, 32, 11008, True),
}


def training(shape, device):
    """Return a model, its optimizer, and a function that makes a step and returns the loss."""
    batch, vocabulary, context, *_ = shape
    torch.manual_seed(0)
    with torch.device(device):
        model = Decoder(*shape[1:]).bfloat16()
        ids = torch.randint(vocabulary, (batch, context + 1))
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].flatten()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs).flatten(0, 1).float(), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step
