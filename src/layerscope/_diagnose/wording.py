"""The rules advise in PyTorch's terms. This puts that advice in another framework's."""

from dataclasses import replace

from layerscope._diagnose.finding import Finding

REPLAY = "layerscope.open_run(path).incident.replay(model) names the operation and its source line."
REPLAY_LOSS = (
    "layerscope.open_run(path).incident.replay(model, lambda output: your_loss) names the "
    "operation and its source line."
)

# A phrase, then what it is in Keras and TensorFlow, and in JAX.
PHRASES = (
    (REPLAY, "", ""),
    (REPLAY_LOSS, "", ""),
    ("torch.where", "where", "jnp.where"),
    ("a GradScaler", "a LossScaleOptimizer", "a loss scale"),
    (" under autocast", " with a mixed dtype policy", ""),
    ("and use autocast", "with a mixed dtype policy", "and cast them for the forward pass"),
    (
        "detach(), .data, .item(), no_grad or",
        "stop_gradient, a cast to integers, .numpy() or",
        "stop_gradient, a cast to integers or",
    ),
    (
        "Load in parallel (num_workers, persistent_workers, pin_memory)",
        "Prefetch with tf.data or a PyDataset's workers, raise steps_per_execution",
        "Prefetch batches in the background",
    ),
    ("Call it in forward", "Use it in call", "Use it in the forward pass"),
    (
        "Build the optimizer from model.parameters(), after replacing layers.",
        "Hand the optimizer all of model.trainable_variables.",
        "Check the optimizer's mask or labels.",
    ),
    (
        "Call optimizer.step(), on the optimizer that was passed to watch.",
        "Apply the gradients with the optimizer that was passed to watch.",
        "Train with rec.optimizer in place of your own. "
        "For a TrainState, that is state = state.replace(tx=rec.optimizer).",
    ),
    (
        "Call model.train() before training, and again after each validation.",
        "Call the model with training=True, and give its call a training argument.",
        "Call the model in its training mode.",
    ),
)
_COLUMNS = {"keras": 1, "tensorflow": 1, "jax": 2}


def reworded(finding: Finding, framework: str | None) -> Finding:
    if framework not in _COLUMNS:
        return finding
    advice = finding.advice
    for row in PHRASES:
        advice = advice.replace(row[0], row[_COLUMNS[framework]])
    return replace(finding, advice=advice.strip())
