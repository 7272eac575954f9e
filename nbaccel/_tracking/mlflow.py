"""The MLflow tracker."""

import json
import os
import warnings
from importlib.util import find_spec
from typing import Any

from nbaccel._tracking.base import LibraryTracker, flatten


class MLflowTracker(LibraryTracker):
    """Starts a run at MLflow's tracking URI, with `logging_dir` for a new experiment's artifacts.

    As in Accelerate, `MLFLOW_EXPERIMENT_NAME`, `MLFLOW_RUN_ID`, `MLFLOW_TAGS` and
    `MLFLOW_NESTED_RUN` win over the arguments.
    """

    name = package = "mlflow"

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        tags: dict[str, Any] | str | None = None,
        nested_run: bool | None = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment_name)
        self.logging_dir = logging_dir
        tags = os.environ.get("MLFLOW_TAGS", tags)
        nested = os.environ.get("MLFLOW_NESTED_RUN", str(nested_run))
        self._options = {
            "run_id": os.environ.get("MLFLOW_RUN_ID", run_id),
            "run_name": run_name,
            "nested": nested.lower() in ("1", "true"),
            "tags": json.loads(tags) if isinstance(tags, str) else tags,
            "description": description,
        }
        self._next_step = 0
        self._mlflow: Any = None
        self.active_run: Any = None

    @classmethod
    def obstacle(cls) -> str | None:
        if (lacking := super().obstacle()) or (find_spec("sqlalchemy") and find_spec("alembic")):
            return lacking
        import mlflow

        if not mlflow.get_tracking_uri().startswith("sqlite"):
            return None
        return 'more than mlflow-skinny for its SQLite store: pip install "nbaccel[mlflow]"'

    @property
    def tracker(self) -> Any:
        """The `mlflow.ActiveRun`."""
        return self.active_run

    def start(self) -> None:
        import mlflow

        self._mlflow = mlflow
        experiment = None
        if self.experiment_name and not self._options["run_id"]:
            if found := mlflow.get_experiment_by_name(self.experiment_name):
                experiment = found.experiment_id
            else:
                artifacts = self.logging_dir and os.path.abspath(self.logging_dir)
                experiment = mlflow.create_experiment(self.experiment_name, artifacts)
        self.active_run = mlflow.start_run(experiment_id=experiment, **self._options)

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self._mlflow.log_params(flatten(values))

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        # MLflow would put every point with no step at zero.
        step = self._next_step if step is None else int(step)
        self._next_step = step + 1
        flat = flatten(values)
        numbers = {name: float(v) for name, v in flat.items() if isinstance(v, float | int)}
        if others := sorted(flat.keys() - numbers.keys()):
            warnings.warn(f"MLflow records only numbers, so not {others}.", stacklevel=1)
        self._mlflow.log_metrics(numbers, step=step, **kwargs)

    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        """Store a matplotlib or plotly figure with the run."""
        self._mlflow.log_figure(figure, artifact_file, save_kwargs=save_kwargs)

    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        """Store a file with the run."""
        self._mlflow.log_artifact(local_path, artifact_path)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        """Store a folder's contents with the run."""
        self._mlflow.log_artifacts(local_dir, artifact_path)

    def finish(self) -> None:
        self._mlflow.end_run()
