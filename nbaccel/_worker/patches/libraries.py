"""Patches Trainer, Lightning and the like in a rank, if and when they are imported."""

from nbaccel._libraries import registry
from nbaccel._worker.patches.import_hooks import after_import


def install() -> None:
    for name in registry.PATCHED:
        after_import(name, registry.patch)
