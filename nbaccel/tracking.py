"""The experiment trackers, at Accelerate's import path."""

from nbaccel import _absent
from nbaccel._tracking.base import GeneralTracker as GeneralTracker
from nbaccel._tracking.base import on_main_process as on_main_process
from nbaccel._tracking.borrowed import AimTracker as AimTracker
from nbaccel._tracking.borrowed import ClearMLTracker as ClearMLTracker
from nbaccel._tracking.borrowed import CometMLTracker as CometMLTracker
from nbaccel._tracking.borrowed import DVCLiveTracker as DVCLiveTracker
from nbaccel._tracking.borrowed import SwanLabTracker as SwanLabTracker
from nbaccel._tracking.borrowed import TrackioTracker as TrackioTracker
from nbaccel._tracking.jsonl import JSONLinesTracker as JSONLinesTracker
from nbaccel._tracking.mlflow import MLflowTracker as MLflowTracker
from nbaccel._tracking.registry import LoggerType as LoggerType
from nbaccel._tracking.tensorboard import TensorBoardTracker as TensorBoardTracker
from nbaccel._tracking.wandb import WandBTracker as WandBTracker

_absent.explain(globals())
