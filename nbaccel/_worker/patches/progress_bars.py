"""Makes a rank's progress bars reach the notebook as events."""

from nbaccel._display import bar, fastprogress_bars
from nbaccel._worker.patches.import_hooks import after_import


def install() -> None:
    """Call once the event sink is in place, and before any of the user's code is loaded."""
    after_import("tqdm.std", bar.patch_standard)
    after_import("tqdm.notebook", bar.patch_notebook)
    after_import("fastprogress.fastprogress", fastprogress_bars.patch)
