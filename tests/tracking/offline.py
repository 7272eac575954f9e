"""Runs a tracker with no telemetry, and with no way to reach another machine."""

import ipaddress
import os
import sys
from contextlib import suppress

QUIET = {
    "AIM_UI_TELEMETRY_ENABLED": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_ENV_DETAILS": "0",  # or it would ask which cloud it is in
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def stay_on_this_machine():
    """Refuses other hosts for the rest of this process. Returns the list of those tried."""
    tried = []

    def watch(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        with suppress(ValueError):
            if host in (None, "localhost") or ipaddress.ip_address(host).is_loopback:
                return
        tried.append(host)
        raise OSError(f"{host} is not this machine")

    os.environ.update(QUIET)
    sys.addaudithook(watch)
    return tried
