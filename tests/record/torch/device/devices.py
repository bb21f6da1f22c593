"""Checks of the device path that hold on any device, and a stand-in for CUDA's streams."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from tests.record.jobs import Job, chain
from tests.stats.oracle import assert_figures, assert_histogram

EXACT = ["step", "kind", "name", "call", "count", "zeros", "nans", "infs", "dtype", "min", "max"]
EXACT += ["estimated", "sample", "pinned", "units", "idle_units", "dead_units", "histogram"]
ROUNDED = ["mean", "std", "abs_mean", "norm"]
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128),
]


def hard_numbers():
    random = np.random.default_rng(0)
    shapes = [(0, 1), (1e4, 1e-2), (0, 1e30), (0, 1e-30), (1e38, 1e37), (0, 1e-42), (3.3, 0)]
    wide = [(0, 1e300), (0, 1e-300), (1e12, 1e-2)]
    for dtype, forms in (("float32", shapes), ("float64", shapes + wide)):
        for form in forms:
            for size in (1, 100, 2049, 20_000):
                for spoilt in (0, 0.1, 1):
                    odd = random.choice([np.nan, np.inf, -np.inf, 0], size)
                    values = np.where(random.random(size) < spoilt, odd, random.normal(*form, size))
                    yield torch.from_numpy(values.astype(dtype))
    # Chunks that differ in scale, and one with nothing finite.
    yield torch.tensor([np.nan, 1e-30, 0, 1e30, -np.inf, 1]).repeat_interleave(4096)


def layouts(device):
    """Made on the device, since a move would tidy them up."""
    image = torch.randn(3, 20, 12, 12, generator=torch.Generator().manual_seed(0)).relu()
    image[:, ::3] = image[..., ::5] = 0
    for dtype in DTYPES:
        values = (image * 9).to(dtype).to(device)
        yield from (values, values[:, 1:, ::2], values[0, 0, 0])
    image = image.to(device)
    yield image.contiguous(memory_format=torch.channels_last)
    yield from (image.transpose(0, 3), image[1, 1, 1].expand(700, 12), image[:0], image[1, 1, 1, 1])
    yield from (torch.complex(image, -image).conj(), torch.complex(image, image).conj().imag)


def sparse_tensors(device):
    dense = torch.randn(40, 30, generator=torch.Generator().manual_seed(0)).relu().to(device)
    yield from (dense.to_sparse(), dense.to_sparse_csr(), (dense * 0).to_sparse())
    for rows, size in (([7, 1, 7, 7, 3], 50), ([1, 0, 1, 1], 2), ([5, 900, 5], 1000)):
        indices = torch.tensor([rows], device=device)
        yield torch.sparse_coo_tensor(indices, dense[: len(rows)] + 1, (size, 30))


class Show(nn.Module):
    def forward(self, tensor):
        return tensor


def rows_for(tensors, path):
    """Record each tensor as the output of a layer of its own, all in one step."""
    layers = nn.ModuleList(Show() for _ in tensors)
    with layerscope.watch(layers, path=path, kinds=["activation"], incident_bytes=0, quiet=True):
        for layer, tensor in zip(layers, tensors, strict=True):
            layer(tensor)
    rows = table(path)
    rows = rows[rows["kind"] == "activation"]
    assert list(rows["name"]) == [str(index) for index in range(len(tensors))]
    return rows


def table(path):
    run = layerscope.open_run(path)
    assert run.meta["gaps"] == []
    return run.sql('SELECT * FROM stats ORDER BY step, "order"')


def assert_true_rows(rows, tensors):
    for row, tensor in zip(rows.to_dict("records"), tensors, strict=True):
        array = tensor.cpu().to_dense().numpy()
        assert_figures(row, array)
        assert_histogram(row | {"histogram": bytes(row["histogram"])}, array)


def assert_same_rows(found, expected, exact=EXACT):
    for ours, theirs in zip(found.to_dict("records"), expected.to_dict("records"), strict=True):
        assert {c: repr(ours[c]) for c in exact} == {c: repr(theirs[c]) for c in exact}
        close = {"rel": 1e-4, "abs": 2e-5 * np.nan_to_num(theirs["abs_mean"]), "nan_ok": True}
        figures = [ours[column] for column in ROUNDED]
        assert figures == pytest.approx([theirs[column] for column in ROUNDED], **close), theirs


def busy_job(device):
    """Has each thing that tempts a recorder to wait: a scaler, a fused step and a tensor's rate."""
    torch.manual_seed(1)
    model = chain(
        fc=nn.Linear(4, 300),
        norm=nn.BatchNorm1d(300),
        act=nn.ReLU(inplace=True),
        drop=nn.Dropout(0.1),
        head=nn.Linear(300, 60),
    ).to(device)
    rate = torch.tensor(0.01, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0, growth_interval=2)
    steps = iter(range(1000))

    def step():
        optimizer.zero_grad(set_to_none=False)
        loss = model(torch.randn(5, 4, device=device)).square().mean()
        scaler.scale(loss * (1e38 if next(steps) == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return Job(model, optimizer, step, scaler)


class Streams:
    """Has what is used of `torch.cuda`. Its device gets nowhere while ``running`` is clear."""

    def __init__(self, milliseconds=0.0):
        self.running = threading.Event()
        self.running.set()
        self.capturing = False
        self.copies, self.waiters, self.followed = 0, set(), set()
        # The current device, where "first" is one that the job does not use. Setting a stream on
        # a device makes a context there.
        self.selected, self.contexts = "first", set()
        # The streams on which copies to the host were started.
        self.copied_on = []
        outer = self

        class Stream:
            cuda_stream = 1

            def __init__(self, device=None):
                pass

            def wait_stream(self, other):
                outer.followed.add(other)

        class Event:
            def __init__(self, enable_timing=False, blocking=False):
                outer.copies += blocking and not enable_timing
                outer.copied_on += [outer.current] * (blocking and not enable_timing)

            def record(self, stream):
                assert stream is outer.current

            def synchronize(self):
                outer.waiters.add(threading.current_thread())
                assert outer.running.wait(60)

            def elapsed_time(self, end):
                return milliseconds

        self.Stream, self.Event, self.current = Stream, Event, Stream()

    def current_stream(self, device):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing and self.selected != "first"

    @contextmanager
    def device(self, device):
        earlier, self.selected = self.selected, device
        try:
            yield
        finally:
            self.selected = earlier

    @contextmanager
    def stream(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier
            self.contexts.add(self.selected)
