"""``layerscope train``: runs a TensorFlow experiment, with flags that override its params file."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer

from layerscope._cli.options import AsJson
from layerscope._cli.output import print_json
from layerscope._errors import FormatError, UsageError
from layerscope._util.text import printable

Text = str | None


def _flag(name: str, metavar: str, help: str) -> Any:
    """Return the flag for a runconfig key, which may be spelled with dashes or underscores."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    return typer.Option(*spellings, metavar=metavar, help=help)


def train(
    params: Annotated[str, typer.Option("-p", "--params", metavar="FILE", help="A YAML file.")],
    model: Annotated[str, _flag("model", "MODULE:CLASS", "Or FILE.py:CLASS.")],
    mode: Annotated[
        Text, _flag("mode", "MODE", "train, eval, eval_all, train_and_eval or predict.")
    ] = None,
    model_dir: Annotated[Text, _flag("model_dir", "FOLDER", "Where all results go.")] = None,
    max_steps: Annotated[Text, _flag("max_steps", "N", "The step to train up to.")] = None,
    eval_steps: Annotated[Text, _flag("eval_steps", "N", "Batches to evaluate.")] = None,
    eval_frequency: Annotated[Text, _flag("eval_frequency", "N", "Steps to an evaluation.")] = None,
    predict_steps: Annotated[Text, _flag("predict_steps", "N", "Batches to predict.")] = None,
    save_summary_steps: Annotated[
        Text, _flag("save_summary_steps", "N", "Record every Nth step.")
    ] = None,
    save_checkpoints_steps: Annotated[
        Text, _flag("save_checkpoints_steps", "N", "Steps to a checkpoint.")
    ] = None,
    keep_checkpoint_max: Annotated[
        Text, _flag("keep_checkpoint_max", "N", "Checkpoints to keep; 0 for all.")
    ] = None,
    log_step_count_steps: Annotated[
        Text, _flag("log_step_count_steps", "N", "Steps to a line of the log.")
    ] = None,
    tf_random_seed: Annotated[Text, _flag("tf_random_seed", "N", "Makes it repeatable.")] = None,
    checkpoint_path: Annotated[
        Text, _flag("checkpoint_path", "PATH", "Weights to start from or evaluate.")
    ] = None,
    warm_start_exclude: Annotated[
        list[str] | None, _flag("warm_start_exclude", "GLOB", "Layers not to start from there.")
    ] = None,
    cs_ip: Annotated[Text, _flag("cs_ip", "IP", "Refused: needs Cerebras hardware.")] = None,
    execution_strategy: Annotated[
        Text, _flag("execution_strategy", "NAME", "pipeline or weight_streaming.")
    ] = None,
    pipeline_stages: Annotated[Text, _flag("pipeline_stages", "N", "Stages of a pipeline.")] = None,
    micro_batches: Annotated[
        Text, _flag("micro_batches", "N", "Pieces of a batch in a pipeline.")
    ] = None,
    pairs: Annotated[
        list[str] | None, _flag("set", "SECTION.KEY=VALUE", "Any other value. May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train or evaluate a TensorFlow model from a params file, and record it."""
    given = dict(locals())

    from layerscope import runner
    from layerscope.runner._settings import RunConfig

    overrides = dict(map(_parse_override, pairs or ()))
    overrides |= {key: given[key] for key in RunConfig.model_fields if given.get(key) is not None}
    # What the model prints is not the result.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = runner.train(model, params, **overrides)
    if as_json:
        print_json(asdict(result))
        return
    facts = {"checkpoint": result.checkpoint, "run": result.run}
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    lines += [f"predictions: {file}" for file in result.predictions]
    for step, metrics in result.evaluations.items():
        lines.append(f"step {step}: " + ", ".join(f"{k} {v:.6g}" for k, v in metrics.items()))
    for line in lines:
        print(printable(line))


def _parse_override(pair: str) -> tuple[str, Any]:
    """Return the key and the value of one ``--set SECTION.KEY=VALUE``."""
    from layerscope._util.config import parse_yaml

    name, equals, text = pair.partition("=")
    if not equals or "." not in name or not all(name.split(".")):
        raise UsageError(f"--set takes SECTION.KEY=VALUE, as in model.width=64, not {pair!r}.")
    if not text.startswith(("[", "{")):
        return name, None if text in ("", "null", "~") else text
    try:
        return name, parse_yaml(text, name)
    except FormatError:
        raise UsageError(f"--set {name} is not a YAML list or mapping, such as [1, 2].") from None
