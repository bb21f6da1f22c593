"""A stand-in for CUDA graphs on the CPU, and checks that hold for it and for real ones."""

from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import layerscope
from layerscope._frameworks.torch import device_streams, internals
from layerscope._record.torch.device.kernel import launcher
from layerscope._record.torch.device.kernel.jobs import JOB_FIELDS, LAUNCH_FIELDS
from tests.record import jobs
from tests.record.oracle import whole_run
from tests.record.torch.device import devices


def simulate(monkeypatch):
    """As on CUDA, a capture changes no tensor and loads no kernel, and a replay runs no Python."""
    streams, start, capturing = devices.Streams(), launcher.start_kernel, []
    loaded = set()

    class Graph(TorchDispatchMode):
        def capture_begin(self):
            self.work, self.before, streams.capturing = [], [], True
            capturing.append(self.__enter__())

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            if function._schema.is_mutable:
                self.before += [(each, each.clone()) for each in tree_leaves(args[0])]
            result = function(*args, **(kwargs or {}))

            def again():
                new = function(*args, **(kwargs or {}))
                for old, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    if old is not value:
                        old.data.copy_(value)

            if not (function.is_view or "empty" in str(function) or "profiler" in str(function)):
                self.work.append(again)
            return result

        def capture_end(self):
            capturing.pop().__exit__(None, None, None)
            streams.capturing = False
            for tensor, value in reversed(self.before):
                tensor.data.copy_(value)

        @torch.no_grad()
        def replay(self):
            for work in self.work:
                work()

    def start_kernel(*arguments):
        constants = arguments[1][LAUNCH_FIELDS + JOB_FIELDS :]
        if capturing:
            assert constants in loaded
            capturing[0].work.append(lambda: start(*arguments))
        else:
            loaded.add(constants)
            start(*arguments)

    @contextmanager
    def graph(graph, pool=None):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    monkeypatch.setattr(device_streams, "streams_of", lambda device: streams)
    monkeypatch.setattr(internals, "unseen_by_modes", nullcontext)
    monkeypatch.setattr(launcher, "start_kernel", start_kernel)
    monkeypatch.setattr(launcher, "_loaded", set())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
    for name in ("synchronize", "Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    return streams


def train(path, device, form, steps=3, **options):
    """Train eagerly, or through one of three forms of graph. Return the weights and the graph."""
    torch.manual_seed(0)
    model = jobs.chain(fc=nn.Linear(4, 6), act=nn.ReLU(), head=nn.Linear(6, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches, x = torch.randn(steps, 5, 4, device=device), torch.ones(5, 4, device=device)
    model(x).sum().backward()  # Libraries set themselves up at their first call.
    optimizer.zero_grad()
    graph = None if form in ("eager", "callables") else torch.cuda.CUDAGraph()
    with layerscope.watch(model, optimizer, path=path, budget=None, quiet=True, **options) as rec:
        if form == "callables":
            torch.cuda.make_graphed_callables(model, (x.clone(),), num_warmup_iters=1)
        elif graph is not None:
            with torch.cuda.graph(graph):
                (loss := model(x).square().mean()).backward()
                if form == "step":
                    optimizer.step()
        for batch in batches:
            x.copy_(batch)
            if graph is None:
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
            else:
                graph.replay()
            if form != "step":
                optimizer.step()
            rec.log(loss=loss.detach())
    return model.state_dict(), graph


def assert_graph_gives_the_eager_run(folder, device, form, **options):
    weights = [train(folder / name, device, name, **options)[0] for name in (form, "eager")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    tables = [devices.table(folder / name) for name in (form, "eager")]
    devices.assert_same_rows(*(t.sort_values(["step", "kind", "name"]) for t in tables))
    runs = [whole_run(folder / name) for name in (form, "eager")]
    ours, theirs = (run.scalars().query("name == 'loss'")[["step", "value"]] for run in runs)
    assert ours.to_numpy().tolist() == theirs.to_numpy().tolist()
    assert runs[0].meta["unobserved"] == runs[1].meta["unobserved"]
