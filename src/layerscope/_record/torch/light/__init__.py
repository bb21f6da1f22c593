"""PyTorch's side of the light steps, which the overhead budget does not record in full.

recorder.py    `LightRecorder`, which the watcher calls, and which reports what the others find
checks.py      the checks of the tensors between layers, and of their gradients
blocks.py      chooses the layers that are checked
norms.py       the norm of each parameter's gradient
"""
