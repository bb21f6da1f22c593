"""Every private name of layerscope that ``compat`` uses, each imported on first use.

Code in ``compat`` uses the public API where that will do, and imports everything else from here.
So the list below shows which private modules, classes and functions ``compat`` depends on, and why.
The one exception is that the ``__main__`` programs import ``_cli``.

The imports below never run as a block. Each name is imported when it is first asked for, so that
using one tool does not load another tool's framework. To add a name, add its import.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # For several tools: errors, output files, and the text of plots.
    from layerscope import _errors as errors
    from layerscope._render import figures
    from layerscope._util.output_files import local_path
    from layerscope._util.patterns import matcher

    # isort: split
    # torchember and @paramlake start recordings in ways that `watch` does not offer.
    from layerscope._dashboard.run_index import RunIndex
    from layerscope._frameworks.identify import framework_of, is_a
    from layerscope._frameworks.keras.internals import is_keras
    from layerscope._frameworks.keras.structure import ModelStructure
    from layerscope._frameworks.patches import substitute, when_imported
    from layerscope._record.keras.adapter import KerasAdapter
    from layerscope._record.keras.callback_base import PortableCallback
    from layerscope._record.lifetime import watchers_of
    from layerscope._record.options import Options, parse_options
    from layerscope._record.series import storable
    from layerscope._record.session import Session
    from layerscope._record.startup import start_session
    from layerscope._record.torch.adapter import TorchAdapter
    from layerscope._record.torch.loops import AdoptingLoop

    # isort: split
    # ParamLake reads its config, finds runs of either format in a store, and plots by epoch.
    from layerscope._api.run import source_of
    from layerscope._query.buckets import Buckets
    from layerscope._query.results import Curve, Heatmap
    from layerscope._store import manifest
    from layerscope._store.filesystem.folder import Folder, open_folder
    from layerscope._store.paramlake import arrays, layouts
    from layerscope._store.paramlake.layouts import (
        CONVERTED,
        KINDS,
        ParamLakeRun,
        TensorByEpoch,
        TensorKey,
    )
    from layerscope._store.paramlake.repository import ParamLakeRepository
    from layerscope._store.snapshots.settings import ALGORITHMS
    from layerscope._util import config as configs
    from layerscope._views.plots import canvas, curves

    # isort: split
    # nnmoduletools' debugger and TrainSense's timer put hooks of their own on PyTorch modules.
    from layerscope._frameworks.torch import internals
    from layerscope._frameworks.torch.distributed_internals import after_averaging
    from layerscope._frameworks.torch.sharding import local_values
    from layerscope._frameworks.torch.trees import tensor_leaves
    from layerscope._record.boundary import ErrorBoundary, Guarded
    from layerscope._record.journal import Journal
    from layerscope._record.torch.compiled.internals import leave_uncompiled
    from layerscope._record.torch.distributed.job import current_job

    # isort: split
    # nnmoduletools' comparer renames and reshapes tensors lazily, and picks parts of a report.
    from layerscope._api.files import as_source
    from layerscope._compare.report import heatmaps, terminal
    from layerscope._compare.report.page import write_report
    from layerscope._compare.tensors.tolerance import parse_tolerance
    from layerscope._files.leaves import is_tensor
    from layerscope._files.source import TensorInfo, TensorSource
    from layerscope._frameworks.name_matching import pair_names
    from layerscope._util.text import printable

    # isort: split
    # TrainSense offers the parts of `advise` and `checkup` one by one, often without a model.
    from layerscope._api.advise import check_settings
    from layerscope._api.profile import check_counts, check_is_torch
    from layerscope._frameworks.torch.memory import stored_elements
    from layerscope._profile.advice import Advice, TrainingSetup, advice_for, sample_bytes
    from layerscope._profile.checkup import Checkup
    from layerscope._profile.formatting import milliseconds, scaled
    from layerscope._profile.plots import gradient_norms, step_breakdown
    from layerscope._profile.torch import batch_adapter
    from layerscope._profile.torch.gradient_health import present_gradients
    from layerscope._record.torch.trial_runs import restored
    from layerscope._render.document import Document, Table
    from layerscope._render.terminal import as_text
    from layerscope._system.gpus import Gpus
    from layerscope._system.limits import ResourceLimits

    # isort: split
    # Cerebras's utilities offer the parts of `runner.train` one by one.
    from layerscope._files.tensorflow_files import import_tensorflow
    from layerscope.runner import _checkpoints as checkpoints
    from layerscope.runner import _predictions as predictions
    from layerscope.runner import _settings as settings
    from layerscope.runner._entry import execute
    from layerscope.runner._params_writer import write_params
    from layerscope.runner._randomness import seed_everything
    from layerscope.runner._replicas import choose_strategy
    from layerscope.runner._user_code import UserCode
else:
    # Hidden from type checkers, which would otherwise accept any name from this module.
    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, attribute = _HOMES[name]
        # With `fromlist`, this also imports a submodule, as a `from` statement does.
        value = globals()[name] = getattr(__import__(module, fromlist=[attribute]), attribute)
        return value


def imports_of(file: str) -> dict[str, tuple[str, str]]:
    """Return the module and attribute of each name that a file imports only for type checkers."""
    return {
        alias.asname or alias.name: (node.module, alias.name)
        for block in ast.parse(Path(file).read_text(encoding="utf-8")).body
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING"
        for node in block.body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }


_HOMES = imports_of(__file__)
