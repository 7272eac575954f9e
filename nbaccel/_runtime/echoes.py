"""Tells the errors that only say that another rank, or the store, went away."""

import re

_FROM_BACK_END = "gloo|nccl|rccl|xccl|hccl|pair closure"
_PEER_WENT_AWAY = (
    "closed by peer|reset by peer|Connection refused|Broken pipe|Read error|pair closure"
    "|Socket (unexpectedly )?closed|Timed out waiting 1ms|remote process exited|was aborted"
)
_ECHO = f"(?is)Dist(Network|Store)Error:|(?=.*({_FROM_BACK_END}))(?=.*({_PEER_WENT_AWAY}))"


def is_echo(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    return bool(re.match(_ECHO, f"{type(error).__name__}: {error.args}"))
