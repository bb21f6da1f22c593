"""Listens on a port, and serves the dashboard there."""

import errno
import ipaddress
import secrets
import socket

import uvicorn

from layerscope._errors import UsageError
from layerscope._view.dashboard.library import Library
from layerscope._view.dashboard.routes import create_app


class Server(uvicorn.Server):
    """Holds its port from the start, so ``url`` can be opened even before ``serve_forever``."""

    def __init__(self, library: Library, host: str, port: int) -> None:
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        token = token_for(address)
        shown = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/"
        self.url += f"?token={token}" if token else ""
        config = uvicorn.Config(
            create_app(library, host, token),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        self.run([self._socket])


def token_for(address: str) -> str | None:
    """Other machines can reach any address but loopback."""
    return None if ipaddress.ip_address(address).is_loopback else secrets.token_urlsafe(24)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not host:
            raise ValueError("it is empty")
        listener = socket.create_server((host, port), family=family)
    except (OSError, ValueError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UsageError(
                f"Port {port} is in use. Choose another with --port, or --port 0 for any free one."
            ) from None
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Check --host and --port."
        ) from None
    # Or else a small answer waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
