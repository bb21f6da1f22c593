"""The `ranks` fixture: runs a function on real gloo processes, forked from one warm parent.

    results = ranks(2, train, path)    # calls train(rank, 2, path) on each rank

The function must stand at the top level of its file. A rank that was killed gives KILLED.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection

import pytest

from tests.support.paths import ROOT

KILLED = "killed"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
}


@pytest.fixture(scope="session")
def ranks():
    yield from launching(os.environ | ENVIRONMENT)


def launching(environment, *imports):
    """The body of such a fixture, whose parent has these variables and has made these imports."""
    ours, theirs = multiprocessing.Pipe()
    parent = subprocess.Popen(
        [sys.executable, __file__, str(theirs.fileno()), *imports],
        pass_fds=[theirs.fileno()],
        env=environment,
    )
    theirs.close()

    def run(world, function, *args, group=True):
        """With group=False, the function calls `join_group` itself, or never."""
        ours.send((world, function.__code__.co_filename, function.__name__, args, group))
        outcomes = ours.recv()
        if failures := [f"rank {n}: {text}" for n, (ok, text) in enumerate(outcomes) if not ok]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for _, result in outcomes]

    yield run
    ours.close()
    parent.wait()


def join_group(rank, world):
    import torch.distributed as dist

    # Through a file, since a TCPStore would listen on every address.
    method = f"file://{os.environ['TEST_RENDEZVOUS']}"
    dist.init_process_group("gloo", init_method=method, rank=rank, world_size=world)


def _be_rank(pipe, function, rank, world, args, group, folder):
    os.chdir(folder)
    os.environ["TEST_RENDEZVOUS"] = os.path.join(folder, "rendezvous")
    try:
        if group:
            join_group(rank, world)
        pipe.send((True, function(rank, world, *args)))
    except BaseException:  # noqa: BLE001
        pipe.send((False, traceback.format_exc()))
        return
    # A rank that left now could break a slower one's last collective operation.
    pipe.poll(120)


def _launch(world, function, args, group, folder):
    context, started = multiprocessing.get_context("fork"), []
    for rank in range(world):
        ours, theirs = context.Pipe()
        arguments = theirs, function, rank, world, args, group, folder
        process = context.Process(target=_be_rank, args=arguments)
        process.start()
        theirs.close()
        started.append((process, ours))
    outcomes, deadline = [], time.monotonic() + 120
    for _, pipe in started:
        try:
            answered = pipe.poll(max(deadline - time.monotonic(), 0))
            outcomes.append(pipe.recv() if answered else (False, "it hung"))
        except EOFError:
            outcomes.append((True, KILLED))
    for process, _ in started:
        process.kill()
        process.join()
    return outcomes


def _serve(connection):
    import torch
    import torch.distributed.fsdp
    import torch.distributed.pipelining
    import torch.distributed.tensor.parallel

    import layerscope

    # Loads the kernel and all else that a recording needs. No backward pass: autograd's
    # threads do not survive a fork.
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = torch.nn.Linear(2, 2)
        torch.optim.SGD(model.parameters()).step()
        with layerscope.watch(model, path=folder, quiet=True):
            model(torch.ones(2, 2))
    # Otherwise each collection in a rank would copy all of the parent's pages.
    gc.freeze()
    load = functools.cache(runpy.run_path)
    while True:
        try:
            world, file, name, args, group = connection.recv()
        except EOFError:
            return
        with tempfile.TemporaryDirectory() as folder:
            connection.send(_launch(world, load(file)[name], args, group, folder))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        importlib.import_module(name)
    _serve(Connection(int(sys.argv[1])))
