"""Guards the dashboard: who may make requests, and which files the server may read."""

import ipaddress
import os
import re
import secrets
import socket

import pyarrow as pa
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerscope._errors import StorageError
from layerscope._store.filesystem.folder import Folder, LocalFolder
from layerscope._store.search import RunSearch, is_inside

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-cache",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def refusal(status: int, message: str) -> Response:
    """Return an error response, with a message that the page shows."""
    return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, status)


class AccessGuard:
    """ASGI middleware that refuses unwanted requests, and adds security headers to all responses.

    It admits only GET and HEAD, and only under the server's own host name. With a ``token``, a
    request must carry that in its URL or in a cookie. With none, the server is on loopback, and
    answers only to loopback's names.
    """

    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app, self._token = app, token
        self._names = {"localhost", host.lower()}
        if token:
            self._names.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        """Return a refusal, a redirect that moves the token into a cookie, or None to let it
        pass.
        """
        if not self._is_own_host(request.headers.get("host", "")):
            return refusal(400, "This server does not go by that name. Use the address it printed.")
        if request.method not in ("GET", "HEAD"):
            return refusal(405, "The dashboard is read-only.")
        if self._token is None:
            return None
        # Cookies are shared between the ports of a host.
        cookie = f"layerscope-{request.scope['server'][1]}"
        if self._is_token(request.query_params.get("token")):
            if request.scope["path"] != "/":
                return None
            response = RedirectResponse("./", 303)
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
            return response
        if self._is_token(request.cookies.get(cookie)):
            return None
        return refusal(401, "A token is needed. Open the address that `layerscope ui` printed.")

    def _is_token(self, given: str | None) -> bool:
        offered = (given or "").encode(errors="replace")
        return secrets.compare_digest(offered, (self._token or "").encode())

    def _is_own_host(self, header: str) -> bool:
        """Whether a Host header names this server, which guards against DNS rebinding.

        Another site can point its own name at this machine, but cannot pose as an IP address.
        """
        match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", header.lower())
        if match is None:
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or self._token is not None
        except ValueError:
            return name in self._names


_OUTSIDE = "it leads outside the folder that is served"


class ConfinedFolder(LocalFolder):
    """A local run's folder whose links and stored paths cannot lead out of the served folder."""

    def __init__(self, path: str, root: str) -> None:
        super().__init__(path)
        self._root = root

    def list(self, directory: str = "") -> dict[str, int]:
        return super().list(self._checked_name(directory))

    def open(self, name: str) -> pa.NativeFile:
        return super().open(self._checked_name(name))

    def read(self, name: str) -> bytes:
        return super().read(self._checked_name(name))

    def check_tree(self, directory: str) -> None:
        """Raise if a link under a directory leads outside, for files that another library opens."""
        for parent, folders, files in os.walk(os.path.join(self.path, directory)):
            for path in (parent, *(os.path.join(parent, name) for name in folders + files)):
                if os.path.islink(path) and not is_inside(path, self._root):
                    raise StorageError(f"Cannot read {path}: {_OUTSIDE}.")

    def _checked_name(self, name: str) -> str:
        if not is_inside(os.path.join(self.path, name), self._root):
            raise PermissionError(_OUTSIDE)
        return name


class ConfinedSearch(RunSearch):
    """A search that finds and opens nothing outside the served folder."""

    def enters(self, entry: os.DirEntry[str]) -> bool:
        # A link leads outside, or else to a run that is found anyway. A name that is not valid text
        # cannot go into a URL.
        return not entry.is_symlink() and entry.name.encode(errors="ignore").decode() == entry.name

    def folder(self, run: str) -> Folder:
        if self.root.remote:
            return super().folder(run)
        return ConfinedFolder(self.location(run), os.path.realpath(self.path))
