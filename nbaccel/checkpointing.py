"""A module of Accelerate's, each of whose names says what to use in its place."""

from nbaccel import _absent

_absent.explain(globals())
