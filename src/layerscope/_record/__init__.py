"""Records a training: hooks the model, counts the steps, and writes the run in the background.

``watch`` has the framework's adapter check its arguments, and calls `startup.start_session`. That
makes a `Session`, and the adapter gives it a `Watcher`. From then on::

    the watcher's hooks --events--> StepCounter --> Session --StepPlan--> the watcher's hooks
    the watcher's hooks --tensors--> RowBuffer, Journal, snapshots --Flusher's thread--> _store

Starting and ending
    startup.py            Starts a session, and chooses its run's path.
    options.py            The options of ``watch``.
    hparams/              The run's hyperparameters.
    destination.py        Checks the options against the path, and opens the run's writer.
    adapters.py           The `Adapter` protocol, and what the frameworks' adapters share.
    tracking.py           ``@track`` and ``layerscope run``, which find the models themselves.
    lifetime.py           The open recordings, and their closing by a call, garbage or exit.
    ending.py             A recording's final status.
    os_signals/           SIGTERM and the operating system's other signals.

One recording
    recorder.py           `Recorder`, the user's handle.
    session.py            `Session`, which holds all the parts.
    steps.py              `StepCounter`, the only owner of the step number.
    plan.py               What a step observes.
    budget.py             The overhead budget, which chooses the steps that are recorded in full.
    rank_agreement.py     Has all ranks choose the same.
    pace.py               Times the steps of a compiled program for it.
    light_steps.py        What is kept of the other steps.
    glances.py            How Keras and JAX measure that.
    spike_detector.py     Tells a spike in the loss or the gradient's norm from noise.
    watcher.py            `Watcher`, the base class of each framework's side.
    boundary.py           Keeps the recorder's failures from reaching the training.

From tensor to row
    series.py, sink.py    What identifies a recorded tensor, and the way to its row.
    receiver.py           The same for tensors that a Keras or JAX step sends to the host.
    nested.py, traced_passes.py, dataflow.py
                          Nested outputs, passes and the dataflow event of such steps.
    traced_signals/       The signals of such steps.
    device_rows.py        Rows that are still on an accelerator.
    metrics.py            Custom metrics and logged values.
    snapshots.py          Whole tensors, and which rank stores them.

Writing
    journal.py            The buffer of scalars, events and gaps.
    signal_buffer.py      Its part for the signals of attention, routers, logits and Adam.
    timing.py             Each step's time.
    resources.py          Samples of the CPU, memory, disk and GPUs.
    flusher.py            The thread that writes the buffers.
    live.py               Diagnosis while the training runs.
    alerts/               Sends its findings to the user, notices hangs, and stops the training.
    convert_paramlake.py  Writes a run from one that ParamLake recorded.

Experiment trackers
    trackers/             Keeps what a program logs to them, and forwards findings and curves.

Faults of wiring
    wiring/               The records of the loss, the data and the loop, and the probes.

The frameworks
    torch/, keras/, tensorflow/, jax/
                          To add a kind of PyTorch training loop, see torch/loops.py.
"""
