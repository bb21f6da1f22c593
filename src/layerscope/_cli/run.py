"""The ``layerscope run`` command, which records a script that has no layerscope code in it."""

from typing import Annotated, Any

import typer

from layerscope._cli.options import IsModule, ScriptCommand, StorageOptions, parse_storage_options
from layerscope._cli.script import Launch, Script
from layerscope._errors import UsageError

# Everything after the script's name is the script's.
RUN_SETTINGS = {"allow_interspersed_args": False}


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def run(
    command: ScriptCommand,
    module: IsModule = False,
    path: Annotated[
        str | None, _option("RUN", "Default: a new folder under layerscope-runs/.")
    ] = None,
    config: Annotated[str | None, _option("FILE", "A YAML file of options.")] = None,
    hparam: Annotated[list[str] | None, _option("NAME=VALUE", "A setting to store.")] = None,
    every: Annotated[str | None, _option("N", "Statistics on every Nth step.")] = None,
    kinds: Annotated[str | None, _option("KIND,...", "Which kinds get statistics.")] = None,
    include: Annotated[list[str] | None, _option("GLOB", "Only these layers.")] = None,
    exclude: Annotated[list[str] | None, _option("GLOB", "Not these layers.")] = None,
    include_types: Annotated[str | None, _option("CLASS,...", "Only these classes.")] = None,
    probe: Annotated[bool, typer.Option("--probe", help="Test a copy of the model too.")] = False,
    budget: Annotated[str | None, _option("SHARE", "Share of step time to stay under.")] = None,
    snapshot_every: Annotated[str | None, _option("N", "Whole tensors every Nth step.")] = None,
    snapshot: Annotated[str | None, _option("KIND,...", "What a snapshot holds.")] = None,
    store: Annotated[str | None, _option("zarr|icechunk", "Where snapshots go.")] = None,
    on_non_finite: Annotated[str | None, _option("record|raise|skip", "What a NaN does.")] = None,
    on_spike: Annotated[str | None, _option("record|skip", "What a spike does.")] = None,
    webhook: Annotated[str | None, _option("URL|'$NAME'", "Post findings there.")] = None,
    stop_on: Annotated[str | None, _option("KIND,...", "Stop at these kinds or severity.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run at --path.")] = False,
    start_step: Annotated[str | None, _option("N", "The number of the first step.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="No findings while training.")] = False,
    forward: Annotated[str | None, _option("TRACKER,...", "Send findings and curves.")] = None,
    storage_options: StorageOptions = None,
    option: Annotated[list[str] | None, _option("NAME=VALUE", "Any option of watch.")] = None,
) -> None:
    """Run a Python script, and record the PyTorch or Keras models that it trains."""
    given = dict(locals(), storage_options=parse_storage_options(storage_options))

    from layerscope._record.options import Options, parse_options
    from layerscope._record.tracking import Tracking
    from layerscope._util.config import guess_value

    keywords = {
        name: value
        for name, value in given.items()
        if name in Options.model_fields and value is not None and value is not False
    }
    for pair in option or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise UsageError("--option takes NAME=VALUE, as in flush_seconds=10.")
        keywords[name.replace("-", "_")] = value
    hparams = {}
    for pair in hparam or ():
        name, equals, value = pair.partition("=")
        if not equals or "hparams" in keywords:
            raise UsageError("--hparam takes NAME=VALUE, and does not go with --option hparams.")
        hparams[name] = guess_value(value)
    script = Script(command[0], command[1:], module)
    options = parse_options(config, {**keywords, "hparams": hparams} if hparams else keywords)
    raise Launch(script, Tracking(options))
