"""Tells the errors that only say that another rank, or the store, went away."""

_FROM_BACK_END = "gloo|nccl|rccl|xccl|hccl|pair closure"
_PEER_WENT_AWAY = (
    "closed by peer|reset by peer|Connection refused|Broken pipe|Read error|pair closure"
    "|Socket (unexpectedly )?closed|Timed out waiting 1ms|remote process exited|was aborted"
)

PATTERN = f"(?is)Dist(Network|Store)Error:|(?=.*({_FROM_BACK_END}))(?=.*({_PEER_WENT_AWAY}))"
"""It matches the start of `"Name: message"` of a `RuntimeError`. It is text, because a script's
ranks import nothing of ours, and get it with their orders."""
