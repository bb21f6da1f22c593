"""The dashboard's web server: its routes, and the socket that it listens on.

``/api/ROUTE`` returns JSON, and any other path a file of the page. The routes are private, and may
change.
"""

import errno
import ipaddress
import re
import secrets
import socket
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from layerscope._dashboard.access import AccessGuard, refusal
from layerscope._dashboard.answers import QUERY_ROUTES, Answer, to_json
from layerscope._dashboard.run_index import RunIndex
from layerscope._dashboard.web_files import media_type, read_web_files
from layerscope._errors import LayerscopeError, NotFoundError, NotRecordedError, UsageError

_WHOLE_NUMBERS = {"first", "last", "width", "step"}
_OPTIONAL = ["first", "last", "width", "tag", "value", "layer"]
_LONGEST_VALUE = 4096


def create_app(index: RunIndex, host: str, token: str | None) -> ASGIApp:
    """Return the ASGI application that serves the page and the runs of an index."""
    files = read_web_files()

    def api(request: Request) -> Response:
        route = request.path_params["route"]
        try:
            answer = _answer(index, route, dict(request.query_params))
        except (LayerscopeError, OSError) as error:
            if isinstance(error, NotFoundError | NotRecordedError):
                return refusal(404, str(error))
            return refusal(400 if isinstance(error, UsageError) else 422, str(error))
        return Response(to_json(route, answer), media_type="application/json")

    def page(request: Request) -> Response:
        if (name := request.path_params["name"] or "index.html") not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=media_type(name))

    app = Starlette(
        routes=[Route("/api/{route}", api), Route("/{name:path}", page)],
        exception_handlers={
            404: lambda *_: refusal(404, "There is no such page."),
            500: lambda *_: refusal(500, "The run could not be read. The terminal has the cause."),
        },
    )
    return AccessGuard(GZipMiddleware(app, compresslevel=1), host, token)


def _answer(index: RunIndex, route: str, given: dict[str, str]) -> Answer:
    """Return the answer to one API route, given the URL's parameters."""
    if route == "runs":
        return index.runs(diagnose="findings" in given)
    if route not in ("run", "findings", "divergence", "tag", "tensor", *QUERY_ROUTES):
        raise HTTPException(404)
    if route in ("findings", "divergence"):
        with index.diagnoses.busy():
            answers = index.open(_required(given, "run"))
            if route == "findings":
                return answers.findings()
            return answers.divergence(index.open(_required(given, "other")))
    with index.pictures.busy():
        answers = index.open(run := _required(given, "run"))
        if route == "run":
            return answers.run() | {"id": run, "name": index.name(run)}
        if route == "tag":
            return answers.tag(**_arguments(given, ["tag"], ["first", "last"]))
        if route == "tensor":
            return answers.tensor(**_arguments(given, ["kind", "name"], ["step", "index"]))
        answer = answers.over_steps(route, **_arguments(given, QUERY_ROUTES[route], _OPTIONAL))
        if route == "heatmap":
            index.warm_soon(answers, given["stat"])
        return answer


def _arguments(given: dict[str, str], required: list[str], optional: list[str]) -> dict[str, Any]:
    """Return the named parameters of a URL, with steps and widths parsed as integers."""
    names = [*required, *(name for name in optional if name in given)]
    arguments: dict[str, Any] = {name: _required(given, name) for name in names}
    for name in _WHOLE_NUMBERS & arguments.keys():
        if not re.fullmatch(r"[0-9]{1,18}", text := arguments[name]):
            raise UsageError(f"{name} must be a whole number, from 0; got {text!r:.40}.")
        arguments[name] = int(text)
    return arguments


def _required(given: dict[str, str], name: str) -> str:
    """Return a parameter of the URL, or raise if it is missing or too long."""
    if name not in given:
        raise UsageError(f"The parameter {name} is missing.")
    if len(given[name]) > _LONGEST_VALUE:
        raise UsageError(f"{name} is longer than {_LONGEST_VALUE} characters.")
    return given[name]


class DashboardServer(uvicorn.Server):
    """A uvicorn server for the dashboard.

    It takes its port when it is made, so ``url`` can be opened even before ``serve_forever``.
    """

    def __init__(self, index: RunIndex, host: str, port: int) -> None:
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        token = token_for(address)
        shown = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/"
        self.url += f"?token={token}" if token else ""
        config = uvicorn.Config(
            create_app(index, host, token),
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
        """Answer requests until ``should_exit`` is set."""
        self.run([self._socket])


def token_for(address: str) -> str | None:
    """Return a new secret token for an address that other machines can reach, or None for
    loopback.
    """
    return None if ipaddress.ip_address(address).is_loopback else secrets.token_urlsafe(24)


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise an error that names the option to change."""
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
