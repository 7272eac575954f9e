"""The TensorBoard tracker."""

import os
from pathlib import Path
from typing import Any

import yaml

from nbaccel._tracking.base import LibraryTracker, flatten, to_builtin


class TensorBoardTracker(LibraryTracker):
    """Writes event files in `logging_dir/run_name`. `kwargs` go to torch's `SummaryWriter`."""

    name = package = "tensorboard"
    requires_logging_directory = True

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str], **kwargs: Any) -> None:
        self.run_name = run_name
        self.logging_dir = os.path.join(logging_dir, run_name)
        self._options = kwargs
        self._next_step = 0
        self.writer: Any = None

    @property
    def tracker(self) -> Any:
        """The `SummaryWriter`."""
        return self.writer

    def start(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(self.logging_dir, **self._options)

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        simple = {
            name: value if type(value) in (bool, int, float, str) else str(to_builtin(value))
            for name, value in flatten(values).items()
        }
        self.writer.add_hparams(simple, {}, run_name=".")
        Path(self.logging_dir, "hparams.yml").write_text(yaml.safe_dump(simple))

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Numbers become scalars, strings text, and arrays histograms."""
        # TensorBoard would draw every point with no step at zero.
        step = self._next_step if step is None else step
        self._next_step = step + 1
        for name, value in flatten(values).items():
            if isinstance(value, float | int):
                self.writer.add_scalar(name, value, step, **kwargs)
            elif hasattr(value, "shape"):
                self.writer.add_histogram(name, value, step, **kwargs)
            elif value is not None:
                self.writer.add_text(name, str(value), step, **kwargs)

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record a batch of images under each name. `kwargs` go to `add_images`."""
        for name, images in values.items():
            self.writer.add_images(name, images, step, **kwargs)

    def flush(self) -> None:
        self.writer.flush()

    def finish(self) -> None:
        self.writer.close()
