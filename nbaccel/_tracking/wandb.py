"""The Weights & Biases tracker."""

from typing import Any

from nbaccel._tracking.base import LibraryTracker


class WandBTracker(LibraryTracker):
    """Starts a run in the project `run_name`. `kwargs` go to `wandb.init`."""

    name = package = "wandb"

    def __init__(self, run_name: str, **kwargs: Any) -> None:
        self.run_name = run_name
        self._options = kwargs
        self.run: Any = None

    @property
    def tracker(self) -> Any:
        """The `wandb.Run`."""
        return self.run

    def start(self) -> None:
        import wandb

        self.run = wandb.init(**{"project": self.run_name, **self._options})

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.run.config.update(values, allow_val_change=True)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.run.log(values, step=step, **kwargs)

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record a list of images under each name."""
        import wandb

        wrapped = {name: list(map(wandb.Image, images)) for name, images in values.items()}
        self.log(wrapped, step, **kwargs)

    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Record a table, given as `columns` and `data` or as a `dataframe`."""
        import wandb

        table = wandb.Table(columns=columns, data=data, dataframe=dataframe)
        self.log({table_name: table}, step, **kwargs)

    def finish(self) -> None:
        self.run.finish()
