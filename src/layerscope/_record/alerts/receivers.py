"""The receivers of alerts that a recording's options ask for, and the one for ``logging``."""

import logging
import sys
from collections.abc import Callable

from layerscope._diagnose.finding import Finding
from layerscope._record.alerts.dispatch import Alert, AlertReceiver
from layerscope._record.alerts.webhook import Webhook
from layerscope._record.options import Options

_logger = logging.getLogger("layerscope")
# Without a handler, `logging` would print each finding on stderr, where it is already.
_logger.addHandler(logging.NullHandler())
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING}


def receivers_for(options: Options) -> list[AlertReceiver]:
    """Return the receivers that the user has asked for. With any, even a quiet run is checked."""
    receivers: list[AlertReceiver] = []
    if options.on_finding is not None:
        receivers.append(_Function(options.on_finding))
    if options.webhook is not None:
        receivers.append(Webhook(options.webhook))
    return receivers


class _Function:
    """The receiver for ``on_finding``."""

    name = "on_finding"

    def __init__(self, function: Callable[[Finding], object]) -> None:
        self._function = function

    def send(self, alert: Alert) -> None:
        self._function(alert.finding)


class Log:
    """The receiver that writes to the logger "layerscope"."""

    name = "logging"

    def send(self, alert: Alert) -> None:
        extra = {"finding": alert.finding}
        _logger.log(_LEVELS[alert.finding.severity], "%s", str(alert.finding), extra=extra)


def is_logging_set_up() -> bool:
    """Tell whether the user has given the logger "layerscope" a handler, or a level that logs."""
    has_handler = any(type(handler) is not logging.NullHandler for handler in _logger.handlers)
    return bool(has_handler or _logger.level) and _logger.isEnabledFor(logging.ERROR)


def is_logged_to_stderr(finding: Finding) -> bool:
    """Tell whether ``logging`` shows a finding on stderr, as it does after ``basicConfig()``."""
    level = _LEVELS[finding.severity]
    handlers = _logger.handlers + (logging.root.handlers if _logger.propagate else [])
    streams = [getattr(handler, "stream", None) for handler in handlers if handler.level <= level]
    return _logger.isEnabledFor(level) and any(stream is sys.stderr for stream in streams)
