"""Pairs a PEFT model with a saved adapter, whose keys lack the adapter's name."""

import sys
import warnings
from typing import Any

from layerscope._errors import UsageError
from layerscope._files.own_files.source import Match
from layerscope._files.source import TensorSource
from layerscope._frameworks.identify import is_a
from layerscope._util.text import listed

# What a PeftModel puts before its base model's names. Transformers adds it when it saves.
_PREFIX = "base_model.model."


def match_adapter(model: Any, file: TensorSource) -> Match:
    """Return how a file holds one of a model's adapters, by asking PEFT what it would save."""
    if "peft" not in sys.modules:
        return Match()
    holders = (
        (path, module)
        for path, module in model.named_modules()
        if is_a(module, "peft", "PeftModel") or "peft_config" in vars(module)
    )
    path, holder = next(holders, ("", None))
    if holder is None:
        return Match()
    state = holder.state_dict()
    # A file with the model's own names is no adapter's.
    if all(name in state for name in file):
        return Match()
    matches = {
        adapter: _match(holder, state, adapter, file, path) for adapter in holder.peft_config
    }
    fitting = [name for name, match in matches.items() if match.names.keys() - state.keys()]
    if not fitting:
        return Match()
    adapter = _choose(fitting, file)
    match = matches[adapter]
    match.notes.append(f"took the file for the adapter {adapter!r}")
    if (others := len(state) - len(match.names.keys() - match.values.keys())) > 0:
        plain = [name for name in match.names.values() if adapter not in name.split(".")]
        patterns = [f"*.{adapter}.*"] * any(f".{adapter}." in n for n in match.names.values())
        patterns += [f"*.{adapter}"] * any(n.endswith(f".{adapter}") for n in match.names.values())
        match.comparison_notes.append(
            f"an adapter's file lacks the model's {others:,} other tensors, such as its base "
            f"weights; to compare only what it holds, pass names={[*patterns, *plain]}"
        )
    return match


def _match(model: Any, state: dict[str, Any], adapter: str, file: TensorSource, path: str) -> Match:
    save = sys.modules["peft"].get_peft_model_state_dict
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # By default, PEFT would ask the Hub whether the embeddings need saving.
        saved = save(model, dict(state), adapter, save_embedding_layers=False)
    names = {id(value): name for name, value in state.items()}
    match = Match()
    for old in file:
        key = old if old in saved or old in state else old.removeprefix(_PREFIX)
        name = names.get(id(saved[key])) if key in saved else key if key in state else None
        if name is not None:
            match.names[old] = f"{path}.{name}" if path else name
        elif key in saved:  # Computed as it is saved, as a prompt's embeddings are.
            match.names[old], match.values[old] = old, saved[key]
    return match


def _choose(adapters: list[str], file: TensorSource) -> str:
    """Return the file's adapter. PEFT saves each but the default in a folder of its name."""
    folder = file._files[0].parent if file._files else None
    if folder is not None and folder.name in adapters:
        return folder.name
    left = [name for name in adapters if folder is None or not (folder / name).is_dir()]
    if len(adapters) == 1 or left == ["default"]:
        return (left or adapters)[0]
    raise UsageError(
        f"{file.description} does not say which of the adapters {listed(adapters)} it holds. "
        "Put it in a folder of that name, or pair the names with rename."
    )
