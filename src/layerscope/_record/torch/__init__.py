"""Records PyTorch models, with hooks on their layers and optimizers.

The control path of one step::

    model(x)          LayerProbe.before -> TorchWatcher._enter -> StepCounter.open
                        -> Session.on_open -> TorchWatcher.start_step: sets hooks, reads weights
    each layer        LayerProbe.after: observes the output, and asks for its gradient
    loss.backward()   GradientCatcher: observes those gradients. PassTracker: the pass trains
    optimizer.step()  OptimizerProbe: observes the gradients, then the updates
                        -> TorchWatcher._on_stepped -> LoopPolicy.completes_step
                        -> StepCounter.complete
    next model(x)     StepCounter.open first ends that step -> TorchWatcher.end_step

Steps
    adapter.py           Checks the arguments of ``watch``.
    watcher.py           `TorchWatcher`, which connects all of these to the session.
    loops.py             A policy for each kind of training loop. Add a new kind here.
    optimizers.py        The hooks on an optimizer. optimizer_settings.py describes it for the run.
    stale_gradients.py   Notices a missing ``zero_grad``.
    wrappers.py          Tells wrappers, such as Lookahead, from the optimizers inside them.
    wrapper_hooks.py     Has an update last until its wrapper returns.
    second_passes.py     Notices SAM's second pass, by the copies of weight_marks.py.
    gradient_hooks.py    The gradients of loops that have no optimizer.
    backward_updates.py  Updates that hooks make within the backward pass.
    backward_loss.py     Takes the loss from ``backward``, where nobody logs it.
    passes.py            Tells training passes from validation.
    validation.py        Records the first batches of each validation pass, apart from the rest.
    timing.py            Splits a step's time into phases.
    global_hooks.py      Process-wide hooks: GradScaler, autograd.grad, any optimizer.
    discovery.py         Finds the models and optimizers for ``track``, with heap_scan.py.

Tensors
    registry.py          Keeps a probe on each chosen layer, parameter and buffer.
    layers.py            The module hooks. hidden_hooks.py keeps them out of copies of the model.
    layer_gradients.py   The gradients of layers' inputs and outputs.
    parameters.py        Parameters and buffers one by one. batched_stats.py takes many at once.
    sparse_tables.py     Embedding tables with sparse gradients.
    quantised_values.py  Quantised weights and optimizer state.
    observer.py          Turns a tensor into a row.
    dataflow.py          Which layer's output goes where.
    taps.py              `layerscope.tap`.
    light/               The cheap measures of the steps that the budget does not record in full.

Signals
    signals/             Attention, routers, output logits, Adam, and the norm before clipping.
    function_mode.py     Reports the functions that a model calls, for these and for the wiring.

Faults of wiring
    wiring/              The records of the loss, the data and the loop, and the probes.

Special cases
    compiled/            ``torch.compile`` and TorchScript.
    device/              Statistics computed on an accelerator.
    distributed/         One rank of a distributed job.
    cuda_graphs.py       The captures and replays of CUDA graphs.
    replicas.py          The replicas of ``nn.DataParallel``, which run in threads.
    incidents/           Catches, stores, replays and skips the steps that spike or make a NaN.
    trial_runs.py        Runs a model for a profile or comparison, unseen by any recording.
"""
