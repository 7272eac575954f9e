"""Numbers a loader's passes, and tells the samplers and datasets that want to know."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from nbaccel._data import randomness


class Epochs:
    """The user may also call a sampler's or a dataset's own `set_epoch`, which then counts."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._number = 0
        self.begun = 0
        """What they were told last."""

    def _followers(self) -> list[Any]:
        found = randomness.parts(self._loader)
        return [part for part in found if callable(getattr(type(part), "set_epoch", None))]

    @property
    def are_followed(self) -> bool:
        return bool(self._followers())

    @property
    def number(self) -> int:
        """That of the running pass, or else of the next."""
        for part in self._followers():
            own = getattr(part, "epoch", None)
            if isinstance(own, int) and (own != self.begun or isinstance(part, DistributedSampler)):
                return own
        return self._number

    def set(self, number: int) -> None:
        self._number = self.begun = number
        for part in self._followers():
            part.set_epoch(number)

    def expect(self, number: int) -> None:
        """Number the next pass. Others are told when it starts: there may be no such epoch."""
        self._number = number
        for part in self._followers():
            if isinstance(part, DistributedSampler):
                part.epoch = number
