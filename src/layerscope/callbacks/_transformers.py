"""The callback for Hugging Face's Trainer, and for trainers built on it."""

from typing import Any

from layerscope._errors import MissingPackageError
from layerscope._record.ending import FINISHED

try:
    from transformers import TrainerCallback

    from layerscope.callbacks._trainer import TrainerRecording
except ModuleNotFoundError as error:
    raise MissingPackageError(
        f"TransformersCallback needs {error.name}. Install it: pip install transformers torch"
    ) from error


class TransformersCallback(TrainerRecording, TrainerCallback):
    """A callback for Hugging Face's ``Trainer`` that records each ``trainer.train()``.

    It also serves trainers built on that one, such as TRL's. A step's number is the trainer's
    ``global_step`` before the update, and its ``loss`` is the sum of what ``backward`` was called
    on. Logged metrics become scalars of the step that has just ended. A trainer that starts from a
    checkpoint resumes the run; one that starts from 0 again gets a new run, ``runs/a-2`` after
    ``runs/a``.

    Args:
        path: A new or empty folder, or a URL. The default is a new folder under
            ``layerscope-runs/``.
        config: A dict or a YAML file of options. Keywords take precedence over it.
        **options: The options of `layerscope.watch`.

    Attributes:
        path: Where the latest run is stored. Before the first, the path that was given, if any.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from layerscope.callbacks import TransformersCallback
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        >>> data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        >>> args = TrainingArguments("out", max_steps=3, report_to="none", save_strategy="no")
        >>> callback = TransformersCallback(path="runs/a", quiet=True)
        >>> result = Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
        {'train_runtime': ...}
        >>> layerscope.open_run(callback.path).steps()["step"].tolist()
        [0, 1, 2]
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start the run, or resume it from the trainer's step.

        Args:
            args: Unused.
            state: The trainer's state, with its ``global_step``.
            control: Unused.
            **kwargs: The trainer's objects, among them ``model`` and ``optimizer``.
        """
        self._begin(kwargs["model"], [kwargs["optimizer"]], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Keep the run's step equal to the trainer's, and stop the trainer for ``stop_on``.

        Args:
            args: Unused.
            state: The trainer's state, with its ``global_step``.
            control: The trainer's flags.
            **kwargs: Unused.
        """
        self._keep_count(state.global_step)
        if self._must_stop():
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the trainer's logged metrics.

        Args:
            args: Unused.
            state: The trainer's state, with its ``global_step``.
            control: Unused.
            **kwargs: The trainer's objects, among them the metrics as ``logs``.
        """
        self._log(state.global_step, kwargs.get("logs") or {})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Close the run as finished.

        Args:
            args: Unused.
            state: Unused.
            control: Unused.
            **kwargs: Unused.
        """
        self._end(FINISHED)
