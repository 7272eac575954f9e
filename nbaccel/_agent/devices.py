"""Gives a plan the devices that its claim was granted."""

import os
from dataclasses import replace

from nbaccel._host import gpus
from nbaccel._host.plan import Plan
from nbaccel._runs.claims import Claim


def granted(plan: Plan, claim: Claim) -> Plan:
    """The other GPUs are hidden, also from code that uses `cuda:LOCAL_RANK`."""
    shown = {**os.environ, **plan.environment}
    if plan.is_remote or plan.devices.shared or not gpus.identities(plan.devices, shown):
        return plan
    chosen = tuple(plan.devices.indices[index] for index in claim.indices)
    return replace(
        plan,
        devices=replace(plan.devices, indices=tuple(range(len(chosen)))),
        environment={**plan.environment, **gpus.mask(plan.devices.type, chosen, shown)},
    )
