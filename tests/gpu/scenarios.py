"""Code for two ranks that either deadlocks on NCCL, or only looks as if it did."""

_LONE = "if rank() == 0:\n    dist.all_reduce(x := full(100))\n"
_PAIR = "dist.send(full(1), 0) if rank() else dist.recv(full(0), 1)\n"
_COALESCED = "dist.all_gather([full(0, 1), full(0, 2)], full(1, rank() + 1))\n"
_EXCHANGE = (
    "sides = [dist.P2POp(call, full(1), 1 - rank()) for call in (dist.isend, dist.irecv)]\n"
    "[work.wait() for work in dist.batch_isend_irecv(sides)]\n"
)

DEADLOCKS = {
    "a lone call": _LONE,
    "a wait in item": _LONE + "    x.item()",
    "a wait in if": _LONE + "    if x: pass",
    "a wait in a copy": _LONE + "    torch.ones(1).to(x.device)",
    "a lone large call": "rank() or dist.all_reduce(full(1, 10**7))",
    "a lone broadcast": "rank() or dist.broadcast(full(1), 0)",
    "a lone asynchronous call": "rank() or dist.all_reduce(full(1), async_op=True)",
    "a lone first receive": "rank() or dist.recv(full(0), 1)",
    "a receive with no send": _PAIR
    + "if rank() == 0:\n    dist.recv(x := full(0), 1)\n    x.item()",
    "two receives": _PAIR + "dist.recv(x := full(0), 1 - rank())\nx.item()",
    "beside a barrier": _LONE + "accelerator.wait_for_everyone()",
    "after a coalesced call": _COALESCED + _LONE + "    x.item()\naccelerator.wait_for_everyone()",
    "a lone coalesced call": _COALESCED + "if rank() == 0:\n    " + _COALESCED,
    "in a new group": "group = dist.new_group()\nrank() and dist.all_reduce(full(1), group=group)",
    "ahead of a call that all make": (
        "group = dist.new_group()\nrank() and dist.all_reduce(full(1), group=group)\n"
        "dist.all_reduce(x := full(1))\nx.item()"
    ),
    "a group that one rank makes": "rank() and dist.new_group()",
}
# What NCCL does then is undefined. The simulator waits for ever.
MISMATCHES = {
    "different sizes": "dist.all_reduce(x := full(1, 1 + rank() * 10**6))\nx.cpu()",
    "different calls": "dist.all_reduce(full(1)) if rank() else dist.broadcast(full(1), 1)",
}
SLOW = {
    "a slow GPU": "rank() or compute(4)\ndist.all_reduce(x := full(1))\nrank() and x.item()",
    "a slow sender": _PAIR + "rank() and compute(4)\n" + _PAIR,
    "a slow receiver": _PAIR + "rank() or compute(4)\n" + _PAIR,
    "a slow exchange": _EXCHANGE + "rank() or compute(4)\n" + _EXCHANGE,
    "a slow coalesced call": _COALESCED + "rank() or compute(4)\n" + _COALESCED,
    "a sleep after a coalesced call": _COALESCED + _EXCHANGE + "rank() or time.sleep(4)",
    "calls that cross on two groups": (
        "groups = [dist.new_group(), dist.new_group()]\nrank() or compute(4)\n"
        "order = reversed(groups) if rank() else groups\n"
        "works = [dist.all_reduce(full(1), group=group, async_op=True) for group in order]\n"
        "[work.wait() for work in works]"
    ),
    "work beside an asynchronous call": (
        "import hashlib\n"
        "rank() and accelerator.wait_for_everyone()\n"
        "work = dist.all_reduce(full(1), async_op=True)\n"
        "rank() or hashlib.pbkdf2_hmac('sha256', b'', b'', 15_000_000)\n"
        "rank() or accelerator.wait_for_everyone()\n"
        "work.wait()"
    ),
}
START = "accelerator.wait_for_everyone()\n"
