"""Exchanges numbers with the experiment trackers that the user's program logs to.

    the program --calls.py, trainers.py--> ScalarMirror --> the run        under track and run
    the run --curves.py, alerts/--> Forwarder --destinations.py--> the program's tracker

calls.py         Intercepts the program's calls of TensorBoard, W&B and MLflow.
trainers.py      Intercepts what Lightning, Transformers and Keras log and pass to those trackers.
mirror.py        Keeps those scalars in the run.
curves.py        Chooses the curves to forward, and their points.
destinations.py  Finds the user's run in each tracker, and writes into it.
forwarding.py    The option ``forward``: a queue and a thread for each tracker.
"""
