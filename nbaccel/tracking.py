"""The experiment trackers, at Accelerate's import path."""

from nbaccel._tracking.base import GeneralTracker
from nbaccel._tracking.jsonl import JSONLinesTracker
from nbaccel._tracking.mlflow import MLflowTracker
from nbaccel._tracking.registry import LoggerType
from nbaccel._tracking.tensorboard import TensorBoardTracker
from nbaccel._tracking.wandb import WandBTracker

__all__ = [
    "GeneralTracker",
    "JSONLinesTracker",
    "LoggerType",
    "MLflowTracker",
    "TensorBoardTracker",
    "WandBTracker",
]
