"""The receiver that posts each alert as JSON, in a form that Slack and Discord both accept."""

import base64
import os
import re
import time
from contextlib import suppress
from http.client import HTTPException
from ipaddress import ip_address
from typing import Any
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from layerscope import __version__
from layerscope._diagnose.finding import headline
from layerscope._errors import LayerscopeError
from layerscope._record.alerts.dispatch import Alert
from layerscope._util import strict_json
from layerscope._util.text import printable

_TRIES = 4
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_TIMEOUT_SECONDS = 10.0
# Discord refuses over 2,000 UTF-16 units. These are for the title, run, message and advice.
_LINE_UNITS = (300, 200, 900, 500)
_MOST_EVIDENCE_BYTES = 8000
_MENTION = re.compile(r"@(?=[\w&!])")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def read_url(value: object) -> SecretStr:
    """Check the option ``webhook``: a URL, or "$NAME" for an environment variable that has one."""
    if not isinstance(value, str):
        raise ValueError("it should be a URL, or '$NAME' for an environment variable")
    url = value.strip()
    if variable := _VARIABLE.fullmatch(url):
        name = variable[1] or variable[2]
        if not (url := os.environ.get(name, "").strip()):
            raise ValueError(f"the environment variable {name} is not set")
    with suppress(ValueError):  # Its message would quote the URL.
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_web and re.fullmatch(r"[!-~]+", url):
            return SecretStr(url)
    raise ValueError("it should be an http:// or https:// URL, in ASCII and without spaces")


class _NoRedirects(request.HTTPRedirectHandler):
    """Makes a redirect an error, since urllib would follow it with a GET that has no alert."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    """Posts alerts to a URL, which is a secret: no error of this class holds any part of it."""

    name = "the webhook"

    def __init__(self, url: SecretStr) -> None:
        self._url = url

    def send(self, alert: Alert) -> None:
        """Post an alert, and try again a few times if the failure may pass."""
        body = strict_json.dumps(payload(alert)).encode()
        for attempt in range(1, _TRIES + 1):
            pause: float | None = _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
            try:
                return self._post(body)
            except HTTPError as error:
                reason = f"it answered with status {error.code}"
                error.close()
                if error.code != 429 and error.code < 500:
                    pause = None
                elif re.fullmatch(r"\d+(\.\d+)?", wait := error.headers.get("Retry-After", "")):
                    pause = min(float(wait), _LONGEST_PAUSE_SECONDS)
            except URLError as error:
                reason = f"it cannot be reached ({type(error.reason).__name__})"
            except (OSError, HTTPException, ValueError) as error:
                # The request may have arrived, and another would then repeat the alert.
                reason, pause = f"it gave no answer ({type(error).__name__})", None
            if pause is None or attempt == _TRIES:
                break
            time.sleep(pause)
        raise LayerscopeError(reason)

    def _post(self, body: bytes) -> None:
        parts = urlsplit(self._url.get_secret_value())
        # Discord's front end refuses urllib's own User-Agent.
        headers = {"Content-Type": "application/json", "User-Agent": f"layerscope/{__version__}"}
        login, _, host = parts.netloc.rpartition("@")
        if login:
            headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
        proxies = request.ProxyHandler({} if _is_loopback(parts.hostname or "") else None)
        post = request.Request(parts._replace(netloc=host).geturl(), body, headers)
        request.build_opener(proxies, _NoRedirects).open(post, timeout=_TIMEOUT_SECONDS).close()


def payload(alert: Alert) -> dict[str, Any]:
    """Return an alert's JSON: ``text`` for Slack, ``content`` for Discord, and the finding."""
    finding, run = alert.finding, os.path.basename(alert.path.rstrip("/"))
    lines = (
        f"layerscope {finding.severity}: {headline(finding)}",
        f"Run {run}, at step {alert.step}",
        finding.message,
        finding.advice and f"Next: {finding.advice}",
    )
    text = "\n".join(_inert(*pair) for pair in zip(lines, _LINE_UNITS, strict=True) if pair[0])
    is_small = len(strict_json.dumps(finding.evidence)) <= _MOST_EVIDENCE_BYTES
    return {
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
        "mrkdwn": False,
        # Discord shows a code block as it is: with no markup, mention or link.
        "content": f"```\n{text}\n```",
        "allowed_mentions": {"parse": []},
        "run": run,
        "current_step": alert.step,
        **{name: getattr(finding, name) for name in ("kind", "severity", "layer", "step")},
        "message": finding.message,
        "advice": finding.advice,
        "evidence": finding.evidence if is_small else {},
        "consequences": list(dict.fromkeys(effect.kind for effect in finding.consequences)),
    }


def _inert(line: str, units: int) -> str:
    """Return a line of bounded length that can neither mention anyone nor end a code block."""
    line = _MENTION.sub("@\u200b", printable(line).replace("`", "'"))
    data = line.encode("utf-16-le")
    if len(data) <= 2 * units:
        return line
    return data[: 2 * units - 2].decode("utf-16-le", "ignore") + "…"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
