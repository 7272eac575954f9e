"""The configuration widget: a form, its buttons, and the code that does the same."""

import json
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from nbaccel._config import files, resolve, schema
from nbaccel._config.mesh_shape import MeshShape
from nbaccel._config.settings import Settings
from nbaccel._driver import selftest
from nbaccel._host import forks, plan
from nbaccel._runtime import sources
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import NbaccelError
from nbaccel.magics import _control, _status
from nbaccel.magics._widget import machine
from nbaccel.magics._widget.form import Form, quiet

_VIEW = "application/vnd.jupyter.widget-view+json"
_INDENT = "104px"
_QUESTION = (
    "Stopping the ranks discards their variables, trained models too. "
    "`%nbaccel pull NAME` first brings one to the kernel."
)

_shown: "ConfigWidget | None" = None
"""Every copy in the notebook is a view of this one, so that no two can disagree."""


def config_widget() -> Any:
    """A form for the number of processes, the GPUs, precision, accumulation, strategy and mesh.

    Once applied, its settings are the defaults of `notebook_launcher` and `%%distributed`.

    Returns:
        The widget, which shows when it is a cell's last expression.
    """
    global _shown
    forks.prewarm()
    found = machine.survey()
    if _shown is None:
        _control.watchers.append(_refresh)
        if shell := sources.ipython_shell():
            shell.events.register("post_run_cell", _refresh)
    if _shown is None or _shown.comm is None:  # the user may have closed it
        _shown = ConfigWidget(found)
    _shown.show_settings(found)
    return _shown


def _refresh(_result: Any = None) -> None:
    if _shown is not None and _shown.comm is not None:
        _shown.refresh()


def equivalent_code(chosen: Mapping[str, Any]) -> str:
    """What does the same without the widget."""
    ranks, precision = chosen["num_processes"], chosen["mixed_precision"]
    defaults = {"gradient_accumulation_steps": 1, "strategy": "ddp", "cpu": False, "gpu_ids": "all"}
    lines = [
        f"%env NBACCEL_{name.upper()}={','.join(map(str, v)) if isinstance(v, tuple) else v}"
        for name, default in defaults.items()
        if (v := chosen.get(name, default)) != default
    ]
    if sizes := MeshShape.asked(chosen.get("parallelism_config", {})).arguments():
        lines.append(f"%env NBACCEL_PARALLELISM_CONFIG={json.dumps(sizes)}")
    argument = f', mixed_precision="{precision}"' * (precision != "no")
    option = f" --mixed-precision {precision}" * (precision != "no")
    lines += [
        f"notebook_launcher(train, num_processes={ranks}{argument})",
        f"# or begin a cell with: %%distributed -n {ranks}{option}",
    ]
    return "\n".join(lines)


def _paragraph(text: str) -> str:
    style = f"margin:4px 0 0 {_INDENT};line-height:1.5;white-space:pre-wrap"
    return f'<div role="status" style="{style}">{escape(text)}</div>'


class ConfigWidget(widgets.VBox):  # type: ignore[misc]
    def __init__(self, machine: machine.Machine) -> None:
        super().__init__()
        self._code, self._message, self._ranks = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._session = self._session_id()
        actions = {
            "Apply": self._apply,
            "Save": self._save,
            "Start": self._start,
            "Stop": self._stop,
            "Self-test": self._test,
        }
        self._buttons = self._row(actions, first_style="success")
        # Other buttons than Stop, which may have been clicked twice while a cell ran.
        self._answers = self._row({"Discard": _control.stop, "Keep": lambda: ""}, "danger")
        self.show_settings(machine)

    def show_settings(self, machine: machine.Machine) -> None:
        """Fill the form with the settings in force."""
        self._machine, self._in_force = machine, resolve.resolve()
        self._form = Form(machine, self._in_force, self._changed)
        heading = widgets.HTML(f"<b>nbaccel</b> &nbsp; {escape(machine.describe())}")
        below = [self._buttons, self._ranks, self._message, self._answers, self._code]
        self.children = [heading, *self._form.rows, *below]
        self._say("")
        self._show_code()
        self.refresh()

    def refresh(self) -> None:
        """Catch up with what a cell or a command has done."""
        with suppress(NbaccelError):  # a bad variable or file is reported where it is used
            if resolve.resolve() != self._in_force:
                return self.show_settings(self._machine)
        session, before = _control.running(), self._session
        self._session = self._session_id()
        if self._session != before or (_control.in_cell and self._is_asking):
            self._say("")
        text = "No ranks are running."
        if session is not None:
            text = f"Running: {_status.heading(session)}"
            if dead := session.health.dead:
                text += f" Dead: {name_ranks(dead)}."
        if _control.in_cell:
            text += " These buttons answer when the cell ends. "
            text += "To interrupt it, use the notebook's stop button."
        self._ranks.value = _paragraph(text)
        return None

    @staticmethod
    def _session_id() -> "weakref.ref[Any] | None":
        session = _control.running()
        return None if session is None else weakref.ref(session)

    @property
    def _is_asking(self) -> bool:
        return bool(self._answers.layout.display != "none")

    def _row(self, actions: Mapping[str, Callable[[], str]], first_style: str) -> Any:
        buttons = [self._button(name, action) for name, action in actions.items()]
        buttons[0].button_style = first_style
        return widgets.HBox(buttons, layout={"margin": f"8px 0 0 {_INDENT}"})

    def _button(self, name: str, action: Callable[[], str]) -> Any:
        def clicked(_: Any) -> None:
            if name == "Discard" and not self._is_asking:
                return  # the click waited behind a cell, whose work was not what was asked about
            self._say("Working\N{HORIZONTAL ELLIPSIS}")
            try:
                self._say(action())
            except (NbaccelError, KeyboardInterrupt) as error:
                # An exception in a callback is shown in a log that nobody has open.
                self._say(f"{type(error).__name__}: {error}")

        button = widgets.Button(description=name, layout={"width": "96px"})
        button.on_click(clicked)
        return button

    def _say(self, text: str) -> None:
        self._message.value = text and _paragraph(text)
        self._answers.layout.display = None if text == _QUESTION else "none"

    def _changed(self) -> None:
        self._say("Not applied yet.")
        self._show_code()

    def _show_code(self) -> None:
        style = "margin:0;line-height:1.5;user-select:all;color:inherit;background:none"
        code = f'<pre style="{style}">{escape(equivalent_code(self._form.chosen()))}</pre>'
        self._code.value = (
            f'<div style="margin-left:{_INDENT}">{quiet("The same in code:")}{code}</div>'
        )

    def _apply(self) -> str:
        chosen = self._form.chosen()
        settings = resolve.resolve(**chosen)
        plan.for_settings(settings)  # refuses before anything has changed
        if (shape := MeshShape.asked(settings.parallelism_config)) != MeshShape():
            shape.fitted(chosen["num_processes"])
        resolve.set_notebook_defaults(**chosen)
        self._in_force = resolve.resolve()
        running = _control.running()
        if (
            running is None
            or running.plan.settings == plan.for_settings(resolve.resolve()).settings
        ):
            return "Applied: these are now the defaults of notebook_launcher and %%distributed."
        return "Applied. The ranks that are running keep their settings until %nbaccel restart."

    def _save(self) -> str:
        self._apply()
        # What the form does not show stays as the file has it.
        stored = Settings(**files.load())
        chosen = schema.clean(self._form.chosen())
        chosen["num_processes"] *= stored.num_machines
        path = files.save(replace(stored, **chosen))
        self._in_force = resolve.resolve()
        return f"Applied, and saved to {path}."

    def _start(self) -> str:
        self._apply()
        if _control.running() is not None:
            return "Applied, but ranks are already running. Stop them to start anew."
        _control.ensure(sources.ipython_shell())
        return ""

    def _stop(self) -> str:
        session = _control.running()
        if session is not None and (session.has_variables or _control.in_cell):
            return _QUESTION
        _control.stop()
        return ""

    def _test(self) -> str:
        checks = selftest.run(**self._form.chosen())
        return "\n".join(
            f"{'passed' if c.passed else 'FAILED'}  {c.name}: {c.detail}" for c in checks
        )

    def __repr__(self) -> str:
        chosen = self._form.chosen()
        settings = ", ".join(f"{name}={value}" for name, value in chosen.items())
        return f"nbaccel. {self._machine.describe()}.\n{settings}\n{equivalent_code(chosen)}"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # ipywidgets would cut the text short.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {"text/plain": repr(self), _VIEW: view}

    def _ipython_display_(self, **_: Any) -> None:
        display(self._repr_mimebundle_(), raw=True)
