"""The table of advice that names a framework's API, with its wording for each framework.

A rule passes these to `RunHistory.phrase`, which picks the column for the run's framework.
"""

from typing import NamedTuple


class Phrase(NamedTuple):
    """One piece of advice in each framework's terms. An empty text says nothing there."""

    torch: str
    # Also for plain TensorFlow.
    keras: str
    jax: str

    def in_terms_of(self, framework: str | None) -> str:
        """Return the text for a run's framework, or PyTorch's if that is unknown."""
        texts = {"keras": self.keras, "tensorflow": self.keras, "jax": self.jax}
        return texts.get(framework or "", self.torch)


def _fill_in(sentence: str, *, torch: str, keras: str, jax: str) -> Phrase:
    """Make a phrase of a sentence with one ``{}``, and each framework's words for that."""
    return Phrase(*map(sentence.format, (torch, keras, jax)))


REPLAY = Phrase(
    torch="layerscope.open_run(path).incident.replay(model) names the operation and its source "
    "line.",
    keras="",
    jax="",
)
REPLAY_LOSS = Phrase(
    torch="layerscope.open_run(path).incident.replay(model, lambda output: your_loss) names the "
    "operation and its source line.",
    keras="",
    jax="",
)


def kept_samples(step: int) -> str:
    """Return the advice on a spike that was kept as an incident."""
    return (
        f"The batch was kept: in run.incidents, the one at step {step} lists its samples, worst "
        "first, and its replay(model) tests whether they are at fault."
    )


# These are the same in every framework.
RAW_SCORES = "Remove the last {}, and give the loss the raw scores."
ONE_UNIT = (
    "For two classes, use one sigmoid unit with a binary cross-entropy. "
    "For more, use one unit for each class."
)

_WHERE = {"torch": "torch.where", "keras": "where", "jax": "jnp.where"}
_SINGULAR_OPERATIONS = "for sqrt, norm or pow at zero, or {} over a branch that is NaN."
BAD_DERIVATIVE_IN_LAYER = _fill_in(f"Look there {_SINGULAR_OPERATIONS}", **_WHERE)
BAD_DERIVATIVE_IN_LOSS = _fill_in(f"Look in the loss {_SINGULAR_OPERATIONS}", **_WHERE)

_SCALER = {"torch": "a GradScaler", "keras": "a LossScaleOptimizer", "jax": "a loss scale"}
GRADIENT_OVERFLOWS = _fill_in("The gradient overflows float16: use {}, or bfloat16.", **_SCALER)
GRADIENT_UNDERFLOWS = _fill_in("Scale the loss with {}.", **_SCALER)

KEEP_WEIGHTS_WIDE = _fill_in(
    "Keep the weights in float32{}, or use bfloat16.",
    torch=" under autocast",
    keras=" with a mixed dtype policy",
    jax="",
)
UPDATES_ROUNDED_AWAY = _fill_in(
    "Keep the weights in float32 {}.",
    torch="and use autocast",
    keras="with a mixed dtype policy",
    jax="and cast them for the forward pass",
)

GRADIENT_IS_CUT = _fill_in(
    "Let its output reach the loss, with no {} on the way.",
    torch="detach() or no_grad",
    keras="stop_gradient or .numpy()",
    jax="stop_gradient",
)
LAYER_NEVER_CALLED = _fill_in(
    "{}.",
    torch="Call it in forward",
    keras="Use it in call",
    jax="Use it in the forward pass",
)
NOT_IN_OPTIMIZER = _fill_in(
    "{}.",
    torch="Build the optimizer from model.parameters(), after replacing layers",
    keras="Hand the optimizer all of model.trainable_variables",
    jax="Include it in the optimizer's mask or labels",
)
GRADIENTS_ARE_DROPPED = Phrase(
    torch="Call optimizer.zero_grad() before loss.backward(), not between it and optimizer.step().",
    keras="Hand the optimizer the gradients that were computed.",
    jax="Hand the optimizer the gradients that were computed.",
)
NO_BACKWARD_PASS = Phrase(
    torch="Call loss.backward() before optimizer.step(), on a loss that is computed from the "
    "model's output without leaving the graph.",
    keras="Compute the loss from the model's output, inside the gradient tape.",
    jax="Differentiate the loss with respect to the parameters that the model is given.",
)
OPTIMIZER_NEVER_STEPS = Phrase(
    torch="Call optimizer.step(), on the optimizer that was passed to watch.",
    keras="Apply the gradients with the optimizer that was passed to watch.",
    jax="Train with rec.optimizer in place of your own. "
    "For a TrainState, that is state = state.replace(tx=rec.optimizer).",
)
USE_TRAINING_MODE = Phrase(
    torch="Call model.train() before training, and again after each validation.",
    keras="Call the model with training=True, and give its call a training argument.",
    jax="Call the model in its training mode.",
)

ONE_UNIT_FOR_EACH_CLASS = _fill_in(
    "Give the last layer one unit for each class, and use {}.",
    torch="cross_entropy",
    keras="a softmax with sparse_categorical_crossentropy",
    jax="softmax_cross_entropy_with_integer_labels",
)

LOAD_FASTER = _fill_in(
    "{}, or decode and transform ahead of time. Whatever else the loop does between steps counts "
    "too, such as logging or running a model that is not watched.",
    torch="Load in parallel (num_workers, persistent_workers, pin_memory)",
    keras="Prefetch with tf.data or a PyDataset's workers, raise steps_per_execution",
    jax="Prefetch batches in the background",
)
_ARRAYS_LEAK = (
    "Look for arrays that outlive their step, in a list, a cache or a callback, and for a "
    "function that is compiled again at every step because its shapes or arguments change."
)
MEMORY_LEAK = Phrase(
    torch="Look for tensors that outlive their step. A loss or output that is kept in a list or "
    "added to a total keeps its graph: keep loss.item() or tensor.detach() instead. Validate "
    "under torch.no_grad(), and detach a recurrent state between steps.",
    keras=_ARRAYS_LEAK,
    jax=_ARRAYS_LEAK,
)

_PASS_TRAINING = "Pass on the training argument of call, in place of training=True."
_DETERMINISTIC = "Pass deterministic=True in evaluation."
DROPOUT_FOLLOWS_MODE = Phrase(
    "Pass training=self.training, or create an nn.Dropout in __init__.",
    _PASS_TRAINING,
    _DETERMINISTIC,
)
ATTENTION_FOLLOWS_MODE = Phrase(
    "Pass dropout_p=0 unless self.training.", _PASS_TRAINING, _DETERMINISTIC
)
MASK_THE_LABELS = Phrase(
    torch="Set the padded labels to -100, or give the loss the pad token as ignore_index.",
    keras="Give the Embedding mask_zero=True, or the loss the pad token as ignore_class.",
    jax="Multiply the losses by a mask of the real tokens, and divide by its sum.",
)
SKIP_THE_PADDING = Phrase(
    torch="Pack the sequences with pack_padded_sequence, or take each one's last real state.",
    keras="Give the Embedding mask_zero=True, and pad with 0.",
    jax="Take each sequence's last real state.",
)
SHUFFLE = _fill_in(
    "Shuffle the training data, {}.",
    torch="as with shuffle=True",
    keras="with shuffle=True, or in tf.data with a buffer as large as the data",
    jax="with a new permutation in each epoch",
)
ONE_DIRECTION = _fill_in(
    "{}, so that the layer is causal.",
    torch="Set bidirectional=False",
    keras="Remove the Bidirectional wrapper",
    jax="Use one direction",
)
CAUSAL_PADDING = _fill_in(
    "{}, so that it is causal.",
    torch="Pad it on the left only",
    keras="Give it padding='causal'",
    jax="Pad it on the left only",
)
CAUSAL_MASK = _fill_in(
    "Give this attention a causal mask, as with {}=True.",
    torch="is_causal",
    keras="use_causal_mask",
    jax="is_causal",
)

# The names of operations and arguments. The loss record has PyTorch's for every framework.
_TERMS = {
    term.torch: term
    for term in (
        Phrase(
            "binary_cross_entropy_with_logits",
            "BinaryCrossentropy(from_logits=True)",
            "sigmoid_binary_cross_entropy",
        ),
        Phrase("binary_cross_entropy", "binary_crossentropy", "sigmoid_binary_cross_entropy"),
        Phrase("cross_entropy", "a crossentropy with from_logits=True", "softmax_cross_entropy"),
        Phrase("nll_loss", "the crossentropy", "the negative log-likelihood"),
        Phrase("mse_loss", "mean_squared_error", "squared_error"),
        Phrase("l1_loss", "mean_absolute_error", "the absolute error"),
        Phrase("logsigmoid", "log_sigmoid", "log_sigmoid"),
        Phrase("attention_layer", "the attention", "the attention"),
        Phrase("dim", "axis", "axis"),
        Phrase("p", "rate", "rate"),
        Phrase("detach()", "stop_gradient", "stop_gradient"),
        Phrase("requires_grad=False", "trainable=False", "no updates"),
        Phrase("ignore_index", "ignore_class", "ignored label"),
    )
}


def term(name: str, framework: str | None) -> str:
    """Return a framework's own name for the operation or argument that PyTorch calls ``name``."""
    return _TERMS[name].in_terms_of(framework) if name in _TERMS else name
