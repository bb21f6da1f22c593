"""Runs one experiment: a training, an evaluation or a prediction.

Every check that can refuse the experiment comes before the first write to ``model_dir``.
"""

import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from layerscope._api.files import load, warm_start
from layerscope._api.watch import watch
from layerscope._errors import NonFiniteError, NotFoundError, UsageError
from layerscope._record import lifetime
from layerscope._record.recorder import Recorder
from layerscope._util.patterns import is_pattern
from layerscope._util.text import listed
from layerscope.runner import _checkpoints as checkpoints
from layerscope.runner import _predictions as predictions
from layerscope.runner._built_model import BuiltModel
from layerscope.runner._checkpoints import SEED, STEP, Checkpoint
from layerscope.runner._inference import Inference, first_batch
from layerscope.runner._internals import has_repeat
from layerscope.runner._model import EVAL, PREDICT, TRAIN, Mode
from layerscope.runner._model_dir import ModelDir, Result
from layerscope.runner._randomness import isolated_global_state, seed_everything
from layerscope.runner._replicas import all_gather, choose_strategy
from layerscope.runner._settings import ExperimentSettings, WorkerRole, typed_params
from layerscope.runner._summaries import intercepting_summaries
from layerscope.runner._trainer import Trainer
from layerscope.runner._user_code import UserCode

_GLOBAL_STEP_KEY = tf.compat.v1.GraphKeys.GLOBAL_STEP
# The user's input functions for each mode, in order of preference.
_INPUT_FUNCTIONS = {
    TRAIN: ["train_input_fn"],
    EVAL: ["eval_input_fn"],
    PREDICT: ["predict_input_fn", "eval_input_fn"],
}


class Experiment:
    """One call of ``runner.train``, from building the model to the last checkpoint."""

    def __init__(self, code: UserCode, settings: ExperimentSettings, role: WorkerRole) -> None:
        self._code, self._settings, self._role = code, settings, role
        self._config = settings.config
        self._folder = ModelDir(settings, role.is_chief)
        self._result = Result(model_dir=self._config.model_dir)
        self._seed = 0

    def run(self) -> Result:
        """Run the mode that the runconfig names, and return the result."""
        config = self._config
        # A multi-worker strategy must be created before TensorFlow has run any operation.
        strategy = choose_strategy(self._role) if config.trains else None
        with (
            isolated_global_state(deterministic=config.tf_random_seed is not None),
            _own_global_step(),
            intercepting_summaries(),
        ):
            if config.trains:
                self._train(strategy)
                all_gather(strategy, 0)  # A worker that exits early makes the chief fail.
            elif self._role.is_chief:
                self._infer()
        return self._result

    def _choose_seed(self, checkpoint: Checkpoint | None) -> int:
        """Return the runconfig's seed, or else the checkpoint's, or else a random one."""
        stored = checkpoint.number(SEED) if checkpoint else None
        choices = self._config.tf_random_seed, stored, secrets.randbits(31)
        return next(seed for seed in choices if seed is not None)

    def _build_model(self, strategy: Any) -> BuiltModel:
        # Each instance gets a copy, since a model may change its params.
        construct = partial(self._code.construct, typed_params(self._settings.params, guess=False))
        return BuiltModel(construct, self._seed, strategy)

    def _dataset(self, network: BuiltModel, mode: Mode) -> Any:
        seed_everything(self._seed)
        return self._code.dataset(
            network.model, _INPUT_FUNCTIONS[mode], typed_params(self._settings.params, guess=False)
        )

    def _inference(self, mode: Mode) -> Inference:
        """Prepare evaluation or prediction on a second instance of the model, on one device.

        With an instance of its own, it cannot disturb the training's state.
        """
        network = self._build_model(tf.distribute.get_strategy())
        steps = self._config.eval_steps if mode == EVAL else self._config.predict_steps
        return Inference(network, self._dataset(network, mode), mode, steps or None)

    def _evaluate(self, inference: Inference, step: int) -> None:
        metrics = inference.evaluate()
        self._folder.open()
        self._folder.write_metrics(step, metrics)
        evaluations = self._result.evaluations | {step: metrics}
        self._result = replace(self._result, metrics=metrics, evaluations=evaluations)

    def _infer(self) -> None:
        """Run the mode ``eval``, ``eval_all`` or ``predict``."""
        mode, inference = PREDICT if self._config.mode == "predict" else EVAL, None
        for checkpoint in self._checkpoints_to_use():
            if inference is None:
                self._seed = self._choose_seed(checkpoint)
                inference = self._inference(mode)
            if SEED in checkpoint.tensors:
                checkpoints.restore(checkpoint, inference.network.variables, whole=False)
            else:
                self._load_by_name(inference.network, checkpoint)
            step = checkpoint.number(STEP)
            _set_global_step(step or 0)
            self._result = replace(self._result, step=step, checkpoint=checkpoint.path)
            self._folder.info(f"Restored {checkpoint.path}")
            if mode == EVAL:
                self._evaluate(inference, step or 0)
                continue
            self._folder.open()
            folder = self._folder.path / predictions.FOLDER
            files = predictions.write_batches(inference.outputs(), folder)
            self._folder.info(f"Wrote predictions to {folder}")
            self._result = replace(self._result, predictions=files)

    def _checkpoints_to_use(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints to evaluate or to predict with."""
        folder, named = self._folder, self._config.checkpoint_path
        steps = checkpoints.kept_steps(folder.path)
        # Ignore `checkpoint_path` if it only names the weights that this training started from.
        was_warm_start = steps and named == folder.trained_with().get("runconfig.checkpoint_path")
        if self._config.mode == "eval_all" and steps:
            for path in (checkpoints.prefix(folder.path, step) for step in steps):
                yield Checkpoint(path, load(path))
        elif named and not was_warm_start and self._config.mode != "eval_all":
            yield Checkpoint(named, load(named))
        elif latest := checkpoints.latest(folder.path, folder.warn):
            yield latest
        else:
            raise NotFoundError(f"There is no checkpoint in {folder.path}. Train first.")

    def _load_by_name(self, network: BuiltModel, checkpoint: Checkpoint) -> None:
        """Load weights that the runner did not write, by matching their names to the model's."""
        rename = self._config.warm_start_rename
        if missing := warm_start(network.module, checkpoint.tensors, rename=rename).missing:
            raise UsageError(
                f"{checkpoint.path} lacks {len(missing)} of the model's variables, such as "
                f"{missing[0]}. If it names them differently, set runconfig.warm_start_rename."
            )

    def _train(self, strategy: Any) -> None:
        """Build the model, restore or warm-start it, and train it up to ``max_steps``."""
        config, folder = self._config, self._folder
        checkpoint = checkpoints.latest(folder.path, folder.warn)
        step = (checkpoint.number(STEP) or 0) if checkpoint else 0
        if len(set(all_gather(strategy, step))) > 1:
            raise UsageError(
                f"The workers find different checkpoints. Let all share {folder.path}."
            )
        self._seed = all_gather(strategy, self._choose_seed(checkpoint))[0]
        network = self._build_model(strategy)
        trainer = Trainer(network, first_batch(self._dataset(network, TRAIN), TRAIN))
        inference = self._inference(EVAL) if config.evaluates and self._role.is_chief else None
        if checkpoint:
            checkpoints.restore(checkpoint, trainer.state, whole=True)
            self._result = replace(self._result, step=step, checkpoint=checkpoint.path)
            del checkpoint
        elif config.checkpoint_path:
            self._warm_start(network, config.checkpoint_path)
        _set_global_step(step)
        self._result = replace(self._result, run=str(self._settings.recording["path"]))
        if step < (config.max_steps or 0):
            self._loop(trainer, inference, step)
            return
        folder.info(f"Already trained for {step} steps. Raise max_steps to go on.")
        if self._role.is_chief:
            checkpoints.remove_old(folder.path, step, config.keep_checkpoint_max)
        if inference:
            self._evaluate_current_weights(network.variables, inference, step, None)

    def _warm_start(self, network: BuiltModel, path: str) -> None:
        patterns, rename = self._config.warm_start_exclude or (), self._config.warm_start_rename
        exclude = [_exclusion_pattern(pattern, list(network.variables)) for pattern in patterns]
        report = warm_start(network.module, path, exclude=exclude, rename=rename)
        loaded, skipped = len(report.loaded), len(report.skipped)
        self._folder.info(f"Warm start from {path}: {loaded} loaded, {skipped} excluded")
        if report.missing:
            self._folder.warn(f"Not in {path}, so new: {listed(report.missing)}.")

    def _loop(self, trainer: Trainer, inference: Inference | None, start: int) -> None:
        """Train from step ``start`` on, with recording, checkpoints and evaluations."""
        config, folder, last = self._config, self._folder, self._config.max_steps or 0
        # Built last, from a fresh seed, so that a resumed training sees the same batches.
        dataset = self._dataset(trainer.network, TRAIN)
        # A dataset that calls `repeat` itself has chosen its number of epochs.
        dataset = dataset if has_repeat(dataset) else dataset.repeat()
        if start:
            folder.warn_of_changes()
            folder.info(f"Resuming from step {start}, after reading the input up to there")
        step, stops, recorder = start, False, None
        remaining = islice(trainer.steps_in(dataset), start, last)
        batches = next(remaining, None)
        with _deferred_signals() as held, ExitStack() as stack:
            if self._role.is_chief:
                options = self._settings.recording.copy()
                options.update(resume=True, start_step=start)
                if options["hparams"] is not False:
                    options["hparams"] = {"seed": self._seed} | options["hparams"]
                recorder = watch(trainer.network.module, trainer.optimizer, **options)
                stack.enter_context(recorder)
            folder.open()
            replicas = trainer.network.strategy.num_replicas_in_sync
            folder.info(f"Training to step {last}: seed {self._seed}, replicas {replicas}")
            train_on = trainer.compile(dataset.element_spec)
            show = stack.enter_context(folder.progress_bar(start, last))
            while batches is not None and not stops:
                loss, stops = train_on(batches, step, bool(held))
                summaries = trainer.summaries.take()
                if recorder:
                    wanted = _is_due(step, config.save_summary_steps)
                    recorder.log(step=step, loss=loss, **(summaries if wanted else {}))
                step += 1
                _set_global_step(step)
                show(step, loss)
                self._result = replace(self._result, loss=loss)
                if _is_due(step, config.log_step_count_steps):
                    folder.info(f"Step {step}: loss {loss:.6g}")
                if _is_due(step, config.save_checkpoints_steps):
                    self._save(trainer, step, recorder)
                if inference and _is_due(step, config.eval_frequency):
                    self._evaluate_current_weights(
                        trainer.network.variables, inference, step, recorder
                    )
                batches = next(remaining, None)
            if recorder and start:
                _note_unsaved_random_state(trainer.network, start)
            if step != self._result.step:
                self._save(trainer, step, recorder)
            if stops:
                all_gather(trainer.network.strategy, 0)  # Wait for the chief's checkpoint.
                folder.info(f"Stopped at step {step}. The same command goes on from there.")
                if not held:
                    raise KeyboardInterrupt  # It was another worker's signal.
                return
            if step < last:
                folder.warn(
                    f"The training input ran out at step {step} of {last}. For more epochs, "
                    "raise or leave out the count in train_input_fn's .repeat()."
                )
            if inference and step not in self._result.evaluations:
                self._evaluate_current_weights(trainer.network.variables, inference, step, recorder)

    def _save(self, trainer: Trainer, step: int, recorder: Recorder | None) -> None:
        # Every worker reads, since reading a distributed variable can be a collective operation.
        tensors = {name: variable.numpy() for name, variable in trainer.state.items()}
        self._refuse_nan(trainer.network, tensors, step)
        folder, keep = self._folder, self._config.keep_checkpoint_max
        path = checkpoints.prefix(folder.path, step)
        if recorder:
            recorder.flush()  # The run then has every step that a resume will not repeat.
            checkpoints.write(folder.path, step, self._seed, tensors, keep)
            folder.info(f"Saved {path}")
        self._result = replace(self._result, step=step, checkpoint=path)

    def _refuse_nan(self, network: BuiltModel, tensors: dict[str, Any], step: int) -> None:
        """Raise if a weight holds NaN, before such checkpoints push out the last good ones."""
        for name, variable in network.variables.items():
            if variable.trainable and np.isnan(tensors[name]).any():
                message = (
                    f"{name} holds NaN after step {step}, so the training ends without that "
                    f"checkpoint. Find the cause with: layerscope diagnose {self._result.run}"
                )
                self._folder.log(message)
                all_gather(network.strategy, 0)
                raise NonFiniteError(message)

    def _evaluate_current_weights(
        self, variables: dict[str, Any], inference: Inference, step: int, recorder: Recorder | None
    ) -> None:
        """Evaluate a copy of the training's weights, and record the metrics."""
        for name, variable in inference.network.variables.items():
            variable.assign(getattr(variables[name], "values", [variables[name]])[0])
        self._evaluate(inference, step)
        if recorder:
            metrics = {f"val_{name}": value for name, value in self._result.metrics.items()}
            recorder.log(step=step - 1, **metrics)


def _note_unsaved_random_state(network: BuiltModel, start: int) -> None:
    """Note in the run which random operations started afresh when the training resumed."""
    for session in lifetime.watchers_of([network.module]):
        for kind in sorted(network.randomness.unsaved):
            reason = "no checkpoint can hold it, so its draws began again when the training resumed"
            session.journal.unobserved(start, f"the random state of {kind}", reason)


def _exclusion_pattern(text: str, names: list[str]) -> str:
    """Return the pattern for an entry of ``warm_start_exclude``.

    Plain text that is not the path of a variable or layer excludes every name that contains it.
    """
    is_path = any(f"{name}/".startswith(f"{text.rstrip('/')}/") for name in names)
    return text if is_path or is_pattern(text) else f"*{text}*"


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and every > 0 and step % every == 0


@contextmanager
def _own_global_step() -> Iterator[None]:
    """Provide a new step counter for ``tf.compat.v1.train.get_global_step``.

    Ported models read it, for instance in a learning rate schedule.
    """
    counters = tf.compat.v1.get_collection_ref(_GLOBAL_STEP_KEY)
    before = counters[:]
    counters[:] = [tf.Variable(0, False, name=_GLOBAL_STEP_KEY, dtype=tf.int64)]
    try:
        yield
    finally:
        counters[:] = before


def _set_global_step(step: int) -> None:
    tf.compat.v1.train.get_global_step().assign(step)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM, so that the step can end and a checkpoint be written.

    The yielded list receives the first signal, which is raised again when the context ends. A
    second signal acts at once.
    """
    held: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {n: was for n in numbers if (was := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def release() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        release()

    for number in before:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        release()
    if held:
        signal.raise_signal(held[0])
