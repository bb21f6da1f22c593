"""Reads the settings of the watched models and of their Lightning trainer, and the seed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from layerscope._frameworks import private_names
from layerscope._frameworks.identify import framework_of, is_a
from layerscope._record.hparams.program import attributes_of, is_config, is_model_config
from layerscope._record.hparams.values import Choice

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")
# PyTorch draws a seed of 53 or 64 bits when it is given none.
_CHOSEN_SEEDS = range(2**32)


def lightning_settings(models: Sequence[object]) -> Iterator[Any]:
    """Yield the ``hparams`` of each Lightning module and its data, and its trainer's settings."""
    for module in (part for model in models for part in _parts(model)):
        if any(is_a(module, home, "LightningModule") for home in _LIGHTNINGS):
            yield module.hparams
            with suppress(RuntimeError):  # It has no trainer.
                trainer = module.trainer
                yield getattr(getattr(trainer, "datamodule", None), "hparams", {})
                yield {name: getattr(trainer, name, None) for name in _TRAINER_SETTINGS}
                yield {"precision": Choice(str(getattr(trainer, "precision", "")))}


def model_configs(models: Sequence[object]) -> Iterator[Any]:
    """Yield each model's outermost ``config``, under ``model``, ``model2`` and so on."""
    for number, model in enumerate(models, 1):
        for part in _parts(model):
            config = attributes_of(part).get("config")
            if is_model_config(config):
                config = _transformers_config(config)
            if is_config("config", config):
                yield {f"model{number}" if number > 1 else "model": config}
                break


def seeds(framework: str) -> Iterator[Any]:
    """Yield the seed of the framework's global generator, if the program has set one."""
    seed = None
    if framework == "torch":
        seed = sys.modules["torch"].initial_seed()
    elif framework == "keras":
        seed = private_names.find("keras.src.utils.rng_utils:get_random_seed", lambda: None)()
    if isinstance(seed, int) and seed in _CHOSEN_SEEDS:
        yield {"seed": seed}


def _parts(model: Any) -> Iterator[Any]:
    """Yield a model and, in PyTorch, the modules inside it, since it may be only a wrapper."""
    yield from model.modules() if framework_of(model) == "torch" else [model]


def _transformers_config(config: Any) -> dict[str, Any]:
    values = {
        name: _transformers_config(value) if is_model_config(value) else value
        for name, value in vars(config).items()
    }
    # The class names the architecture, whereas the instance's may come from a file.
    kind = type(config).model_type
    return values | {"model_type": Choice(kind) if kind else None}
