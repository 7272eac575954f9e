"""The IPython extension: `%%distributed`, `%nbaccel` and the configuration widget."""

from typing import Any

__all__ = ["load_ipython_extension", "unload_ipython_extension"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbaccel`. It starts the fork server, and no rank."""
    from nbaccel._host import forks
    from nbaccel._serialization import imports
    from nbaccel.magics import _commands

    forks.prewarm()
    imports.watch()
    shell.register_magics(_commands.Commands(shell))
    if _commands.question_mark_as_help not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(_commands.question_mark_as_help)
        shell.set_hook("complete_command", _commands.complete, str_key="%nbaccel")


def unload_ipython_extension(shell: Any) -> None:
    """The ranks live on, so that `%reload_ext` loses nothing. `%nbaccel stop` ends them."""
    for kind, name in (("cell", "distributed"), ("line", "nbaccel")):
        shell.magics_manager.magics[kind].pop(name, None)
