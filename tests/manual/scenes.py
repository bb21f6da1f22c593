"""What the manual's examples take for granted: a model, its data, and runs made earlier."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import layerscope
from tests.support.paths import FIXTURES

STEPS = 600
JOB = FIXTURES / "format-1/job"
SCRIPT = """
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


class Model(nn.Module):
    """Has the layers that the manual names, and takes images of any size."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.ModuleDict({"qkv": nn.Linear(12, 12)})])
        self.head = nn.Linear(12, 10)

    def forward(self, images):
        x = images[..., :2, :2].flatten(1)
        for block in self.blocks:
            x = x + block["qkv"](x).tanh()
        return self.head(x)


def training():
    torch.manual_seed(0)
    model, loss_fn = Model(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    images = torch.randn(512, 3, 2, 2)
    loader = list(zip(images.split(32), images.flatten(1)[:, :10].argmax(1).split(32), strict=True))

    def train_for(rec, steps=STEPS, spoilt_at=None):
        for step in range(steps):
            x, y = loader[step % len(loader)]
            optimizer.zero_grad()
            loss = loss_fn(model(x / (step != spoilt_at)), y)
            loss.backward()
            optimizer.step()
            rec.log(loss=loss)

    names = {"model": model, "optimizer": optimizer, "loss_fn": loss_fn, "loader": loader}
    return names | {"train_for": train_for, "layerscope": layerscope, "np": np, "torch": torch}


def record(path, *, steps=STEPS, spoilt_at=None, tag=None, **options):
    names = training()
    options = {"path": path, "snapshot_every": 100, "quiet": True} | options
    with layerscope.watch(names["model"], names["optimizer"], **options) as rec:
        names["train_for"](rec, steps, spoilt_at)
    if tag:
        layerscope.open_run(path).tag(tag)


def prepare(folder):
    """Fill the folder that every page starts from."""
    record(folder / "runs/a")
    shutil.copytree(folder / "runs/a", folder / "runs/b")
    weights = Model().state_dict()
    for name in ("model", "ported", "pretrained", "old", "new"):
        save_file(weights, folder / f"{name}.safetensors")
    torch.save(weights, folder / "original.pt")
    torch.save({"model": weights}, folder / "checkpoint.pt")
    (folder / "train.py").write_text(SCRIPT)


def record_again(**options):
    shutil.rmtree("runs/a")
    record(Path("runs/a"), **options)


# Each function below prepares the examples on one subject. It is given a block's text, and returns
# more names for that block.


def compiled(text):
    # Inductor takes half a minute here, and has tests of its own.
    def quickly(model, **options):
        return torch.compile(model, backend="aot_eager", **options)

    return {"torch": type("torch", (), {"compile": staticmethod(quickly)})}


def open_run(text):
    return {"run": layerscope.open_run("runs/a")}


def distributed(text):
    if not torch.distributed.is_initialized() and "DistributedDataParallel" in text:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return {"DistributedDataParallel": nn.parallel.DistributedDataParallel}


def files(text):
    if "ml_dtypes" in text:
        layerscope.save({"head.weight": np.ones(3, ml_dtypes.bfloat16)}, "model.npz")
    return {"ml_dtypes": ml_dtypes}


def icechunk(text):
    if "import icechunk" in text:
        record_again(steps=101, store="icechunk", tag="best")
    return {}


def incidents(text):
    if "incident" not in text:
        return {}
    if "callback" not in text:
        record_again(steps=5, spoilt_at=3)
        return {}
    from layerscope.callbacks import TransformersCallback

    names, callback = trainers(text), TransformersCallback()
    unlabelled = [row | {"labels": [-100] * 3} for row in names["data"]]
    trainer = names["transformers"].Trainer
    trainer(names["model"], names["args"], train_dataset=unlabelled, callbacks=[callback]).train()
    return names | {"callback": callback, "tokenizer": names["transformers"].ByT5Tokenizer()}


def spikes(text):
    names, path = training(), "runs/a"
    shutil.rmtree(path)
    with layerscope.watch(names["model"], names["optimizer"], path=path, quiet=True) as rec:
        names["train_for"](rec, 32)
        names["loader"][0][0][:2] *= -1000
        names["train_for"](rec, 1)
    assert layerscope.open_run(path).incidents
    return {}


def jax(text):
    import jax
    import optax

    def loss_fn(params, x):
        return ((jax.nn.relu(x @ params["hidden"]["w"]) @ params["out"]["w"]) ** 2).mean()

    params = {"hidden": {"w": jax.numpy.ones((4, 4))}, "out": {"w": jax.numpy.ones((4, 1))}}
    batches = [jax.numpy.ones((2, 4))] * 3
    return {"jax": jax, "optax": optax, "params": params, "batches": batches, "loss_fn": loss_fn}


def keras(text):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
    return {"model": model, "x": x, "y": x[:, :1]}


def models(text):
    if "model_bf16" in text:
        good, odd = Model(), Model()  # Their weights differ.
        return {"model_bf16": odd.bfloat16(), "model_fp32": good, "inputs": torch.randn(4, 3, 2, 2)}
    if "keras_model" not in text:
        return {}
    import keras

    layers = keras.layers
    block = keras.Sequential([layers.Flatten(), layers.Dense(2, name="dense")], name="block")
    port = keras.Sequential([keras.Input((4, 4, 3)), layers.Conv2D(2, 4, name="conv"), block])
    features = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    original = nn.Sequential()
    original.features, original.classifier = features, nn.Linear(2, 2)
    return {"keras_model": port, "torch_model": original, "images": torch.randn(2, 3, 4, 4)}


def reading(text):
    if not Path("single").exists():
        shutil.copytree("runs/a", "single")
    shutil.rmtree("runs/a")
    shutil.copytree(JOB if "rank=" in text else "single", "runs/a")
    return {"run": layerscope.open_run("runs/a")}


def custom_metric(text):
    if "@rec.metric" not in text:
        return {}
    names = training()
    rec = layerscope.watch(names["model"], names["optimizer"])
    names["train_for"](rec, 2)
    rec.flush()
    return {"rec": rec, "run": layerscope.open_run(rec.path)}


def leak(text):
    return {"losses": [], "loss": torch.ones(())}


def tensorflow(text):
    import keras as library
    import tensorflow as tf

    names = keras(text)
    optimizer, loss_fn = library.optimizers.SGD(), library.losses.MeanSquaredError()
    dataset = tf.data.Dataset.from_tensor_slices((names["x"], names["y"])).batch(10)
    return names | {"tf": tf, "optimizer": optimizer, "loss_fn": loss_fn, "dataset": dataset}


def trainers(text):
    import lightning
    import transformers

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

        def training_step(self, batch, index):
            self.trainer.should_stop = True
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    return {
        "lightning": lightning,
        "transformers": transformers,
        "module": Module(),
        "loader": torch.utils.data.DataLoader([(torch.randn(3, 2, 2), 0)] * 4, batch_size=2),
        "model": transformers.GPT2LMHeadModel(config),
        "args": transformers.TrainingArguments("checkpoints", max_steps=2, save_strategy="no"),
        "data": [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8,
        "config": {},
        "train_for": lambda rec: exec(SCRIPT, {}),
    }


# For each page, the functions that prepare its blocks, each with a word that the block must have.
SCENES = {
    "compare": [(files, ""), (models, "")],
    "diagnosis": [(leak, "losses"), (incidents, ""), (open_run, "precision")],
    "distributed": [(distributed, "")],
    "files": [(files, ""), (models, "")],
    "format": [(icechunk, "")],
    "jax": [(jax, "")],
    "keras": [(keras, "fit"), (tensorflow, "GradientTape")],
    "pytorch": [(trainers, "Callback"), (trainers, "track"), (compiled, "compile")],
    "reading": [(reading, "run.")],
    "recording": [(custom_metric, "")],
    "spikes": [(spikes, "incidents")],
}


def names_for(page, text):
    names = {}
    for scene, word in SCENES.get(page, ()):
        names |= scene(text) if word in text else {}
    return names
