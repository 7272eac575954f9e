"""The error of ranks whose machines a scheduler takes away."""

from dataclasses import dataclass

from nbaccel._job import diagnosis
from nbaccel._job.group import RankGroup
from nbaccel.errors import NbaccelError


@dataclass(frozen=True)
class Eviction:
    cause: NbaccelError
    """The scheduler's reason."""
    was_warned: bool
    """Whether the ranks were interrupted for it."""

    def explain(self, group: RankGroup, error: BaseException | None) -> NbaccelError:
        """What to raise in place of `error`, which is how the ranks' job has ended."""
        lines = [str(self.cause)]
        has_failed = any(s.failure and not s.failure.interrupted for s in group.states)
        if error is None or (self.was_warned and not has_failed):
            table = diagnosis.table({state.rank: state.place for state in group.states})
            lines += ["The ranks were interrupted, so that `finally` blocks could save:", table]
        elif self.was_warned:
            lines += [f"After the warning, {error}"]
        explained = type(self.cause)("\n".join(lines))
        if isinstance(error, NbaccelError) and has_failed:
            explained._remote_traceback = error._remote_traceback
        return explained
