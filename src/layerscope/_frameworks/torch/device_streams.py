"""Streams, events and pinned memory, behind one interface for CUDA and all other devices.

Only CUDA has streams here. On any other device the same calls work, but a copy to the host blocks
and nothing is timed.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

# The events at the start and end of some work on one stream.
EventPair = tuple[Any, Any]


def streams_of(device: torch.device) -> Any:
    """Return the module that has the device's streams and events, or None if it has none."""
    return torch.cuda if device.type == "cuda" else None


def widest_real(device: torch.device) -> torch.dtype:
    """Return the widest float dtype that the device supports."""
    return torch.float32 if device.type == "mps" else torch.float64


class _HostCopy:
    """A copy from a device to the host that has been started.

    Only the first thread to wait for it synchronises with the device.
    """

    def __init__(self, event: Any) -> None:
        self._event, self._lock = event, threading.RLock()
        _copies[id(self)] = self

    def wait(self) -> None:
        with self._lock:
            if self._event is not None:
                self._event.synchronize()
                self._event = None


_copies: weakref.WeakValueDictionary[int, _HostCopy] = weakref.WeakValueDictionary()


def finish_copies() -> None:
    """Wait for all copies that have been started, so that no other thread has to wait later."""
    for reference in _copies.valuerefs():
        if (copy := reference()) is not None:
            copy.wait()


class DeviceStream(NamedTuple):
    """A device and one of its streams, which is None on a device without streams.

    Memory that is allocated and used on the same stream needs no synchronisation.
    """

    device: torch.device
    stream: Any

    @classmethod
    def of(cls, device: torch.device) -> "DeviceStream":
        """Return the device's current stream."""
        api = streams_of(device)
        return cls(device, api.current_stream(device) if api else None)

    def is_capturing(self) -> bool:
        """Return whether work that is queued now would become part of the user's CUDA graph."""
        # The default stream cannot be captured, and asking takes several microseconds.
        if self.stream is None or self.stream.cuda_stream == 0:
            return False
        api = streams_of(self.device)
        with api.device(self.device):  # PyTorch answers for the current device.
            return bool(api.is_current_stream_capturing())

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this stream the current one for a block."""
        if api := streams_of(self.device):
            # Leaving `torch.cuda.stream` sets a stream on the device that was current before,
            # which would make a context on a GPU that the job does not use.
            with api.device(self.device), api.stream(self.stream):
                yield
        else:
            yield

    @contextmanager
    def timed(self, spans: list[EventPair], times: int = 1) -> Iterator[None]:
        """Make this stream current for a block, and add its events to ``spans`` so many times."""
        with self.entered():
            start = self.mark(enable_timing=True)
            yield
            if start is not None:
                spans += [(start, self.mark(enable_timing=True))] * times

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy an array to the device, without blocking on CUDA."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """Start copying a tensor to the host, and return the copy and a function that waits for it.

        This stream must be the current one.
        """
        pinned = self.device.type == "cuda"
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
        host.copy_(tensor, non_blocking=pinned)
        # A blocking event lets the thread that waits for it sleep rather than spin.
        event = self.mark(blocking=True)
        return host, (lambda: None) if event is None else _HostCopy(event).wait

    def download_aside(self, tensor: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """As `download`, for a large tensor, whose slow copy would hold up this stream.

        This stream only clones it, and the recorder's own stream copies the clone. An allocator
        that runs short waits for that copy and takes the memory back.
        """
        if self.stream is not None:
            with suppress(torch.cuda.OutOfMemoryError):
                clone = tensor.clone()
                aside = copy_stream_after(self.device, [self])
                if clone.is_cuda:
                    clone.record_stream(aside.stream)
                with aside.entered():
                    return aside.download(clone)
        return self.download(tensor)

    def mark(self, **options: bool) -> Any:
        """Record an event on this stream and return it, or return None without streams."""
        if self.stream is None:
            return None
        event = streams_of(self.device).Event(**options)
        event.record(self.stream)
        return event


def copy_stream_after(device: torch.device, others: Iterable[DeviceStream]) -> DeviceStream:
    """Return the recorder's own stream on a device, set to wait for the work queued on the others.

    Copies to the host go on this stream, so that they do not hold up the user's work.
    """
    api = streams_of(device)
    if api is None:
        return DeviceStream(device, None)
    stream = _own_stream(api, device)
    for other in others:
        stream.wait_stream(other.stream)
    return DeviceStream(device, stream)


def seconds_in(spans: Sequence[EventPair]) -> float:
    """Return the total device time between each pair of events, waiting for them if need be."""
    for _, end in spans:
        end.synchronize()
    return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000


@cache
def _own_stream(api: Any, device: torch.device) -> Any:
    return api.Stream(device)
