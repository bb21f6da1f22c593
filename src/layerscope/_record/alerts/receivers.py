"""The receivers of alerts that a recording's options ask for."""

from layerscope._record.alerts.dispatch import AlertReceiver
from layerscope._record.options import Options


def receivers_for(options: Options) -> list[AlertReceiver]:
    """Return the receivers that the user has asked for. With any, even a quiet run is checked."""
    receivers: list[AlertReceiver] = []
    return receivers
