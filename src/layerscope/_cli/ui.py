"""``layerscope ui``: serves the dashboard."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from layerscope._cli.options import (
    RunsFolder,
    StorageOptions,
    folder_or_usual,
    parse_storage_options,
)
from layerscope._cli.output import print_stderr
from layerscope._errors import StorageError

if TYPE_CHECKING:
    from layerscope._dashboard.run_index import RunIndex

Port = Annotated[
    int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")
]
Host = Annotated[
    str,
    typer.Option("--host", metavar="HOST", help="Beyond loopback, the address carries a token."),
]


def ui(
    path: RunsFolder = None,
    port: Port = 8080,
    host: Host = "127.0.0.1",
    storage: StorageOptions = None,
) -> None:
    """Look at runs in a browser, live or finished."""
    from layerscope._dashboard.run_index import RunIndex

    index = RunIndex(folder_or_usual(path), parse_storage_options(storage))
    index.check()
    serve(index, host, port)


def serve(index: "RunIndex", host: str, port: int) -> None:
    """Serve the dashboard until SIGINT or SIGTERM arrives, and then end the process."""
    from layerscope._dashboard.server import DashboardServer

    server = DashboardServer(index, host, port)
    # A thread that reads files releases the GIL often. Each time, it waits for up to this long to
    # get it back from a thread that is diagnosing, and the default of 5 ms would add up.
    sys.setswitchinterval(0.0005)
    serving = threading.Thread(target=server.serve_forever, daemon=True)
    with suppress(KeyboardInterrupt):
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.default_int_handler)
        serving.start()
        print_stderr(f"Serving {index.path} at {server.url} (Ctrl-C stops it)")
        if not index.ids:
            print_stderr("It holds no runs yet. They are shown as they appear.")
        while serving.is_alive():
            serving.join(0.5)
        raise StorageError("The server has stopped, for the reason given above.")
    # Nothing is ever written, so there is no reason to wait for a read that may take minutes.
    sys.stderr.flush()
    os._exit(0)
