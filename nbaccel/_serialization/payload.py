"""Packed values, as the messages between processes carry them."""

from dataclasses import dataclass

from nbaccel._ipc.descriptors import Descriptor


@dataclass(frozen=True)
class Payload:
    """A file of pickles, then the bytes of their tensors, then its `Contents`."""

    file: Descriptor
    contents_at: int
    definitions: "Payload | None" = None
    """The classes and functions of `tokens` themselves, for a kernel that does not have them."""
    tokens: frozenset[int] = frozenset()
    cuts: tuple[int, ...] = ()
    """Where its large values begin and end."""
    attachments: tuple[Descriptor, ...] = ()
    """Files with more of its tensors' bytes. Only a launch on the kernel's own machine has any."""
