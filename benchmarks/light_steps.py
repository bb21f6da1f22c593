"""Counts the bytes and launches of a light step on meta tensors, and gives its cost on paper.

    python -m benchmarks.light_steps

The device is an H100: 2.6 TB/s, and 5 microseconds a launch, which are added up as if none
overlapped. GPT-2 has float32 gradients and blocks, as under autocast. Llama is in bfloat16.
"""

import math
import tempfile
from unittest import mock

import torch
import transformers

import layerscope
from layerscope._record import budget
from layerscope._record.torch.light import checks, recorder

BYTES_A_SECOND, LAUNCH_SECONDS = 2.6e12, 5e-6
# PyTorch's list operations take this many tensors, or chunks of 65,536 elements, in one launch.
TENSORS_A_LAUNCH, CHUNKS_A_LAUNCH = 110, 320


def count(name, config, dtype, shape, step_seconds):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        tokens = torch.zeros(shape, dtype=torch.long)
        mask = torch.zeros(shape[0], 1, shape[1], shape[1], dtype=torch.bool)
    optimizer, sizes = torch.optim.SGD(model.parameters()), []
    with (
        tempfile.TemporaryDirectory() as path,
        mock.patch.object(budget, "FIRST_STEPS", 1),
        mock.patch.object(budget.CostMeter, "add", lambda self, _: setattr(self, "stride", 8)),
        mock.patch.object(checks, "float_values", torch.Tensor.detach),
        mock.patch.object(recorder.LightRecorder, "_read", lambda *a: sizes.append(a[2].nbytes)),
        layerscope.watch(model, optimizer, path=path, budget=0.05, records=(), quiet=True),
    ):
        for _ in range(2):
            model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = list(model.parameters())
    chunks = sum(math.ceil(weight.numel() / 65_536) for weight in weights)
    launches = math.ceil(len(weights) / TENSORS_A_LAUNCH + chunks / CHUNKS_A_LAUNCH)
    # Five more finish the norms, and stack and copy the results.
    launches += len(sizes) + 5
    traffic = sum(sizes) + sum(weight.nbytes for weight in weights)
    seconds = traffic / BYTES_A_SECOND + launches * LAUNCH_SECONDS
    print(
        f"{name}: {len(sizes)} checks, {traffic / 1e9:.2f} GB, {launches} launches, "
        f"{1000 * seconds:.2f} ms, {seconds / step_seconds:.1%} of a step"
    )


if __name__ == "__main__":
    count("GPT-2 124M, 16 x 1024", transformers.GPT2Config(), torch.float32, (16, 1024), 0.045)
    count("Llama 7B, 1 x 4096", transformers.LlamaConfig(), torch.bfloat16, (1, 4096), 0.462)
