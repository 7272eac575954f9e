"""A saved result names this module for each part that could not travel from its rank."""

from nbaccel._serialization.unpacking import left_behind as left_behind
