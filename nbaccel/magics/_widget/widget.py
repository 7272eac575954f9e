"""The configuration widget: a form, its buttons, and the code that does the same."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from nbaccel._config import files, resolve, schema
from nbaccel._config.settings import Settings
from nbaccel._driver import selftest
from nbaccel._host import forks, plan
from nbaccel._runtime import sources
from nbaccel.errors import NbaccelError
from nbaccel.magics import _control, _status
from nbaccel.magics._widget import machine
from nbaccel.magics._widget.form import Form, quiet

_VIEW = "application/vnd.jupyter.widget-view+json"


def config_widget() -> Any:
    """A form for the number of processes, the GPUs, precision, accumulation and strategy.

    Once applied, its settings are the defaults of `notebook_launcher` and `%%distributed`.

    Returns:
        The widget, which shows when it is a cell's last expression.
    """
    forks.prewarm()
    return ConfigWidget(machine.survey())


def equivalent_code(chosen: Mapping[str, Any]) -> str:
    """What does the same without the widget."""
    ranks, precision = chosen["num_processes"], chosen["mixed_precision"]
    defaults = {"gradient_accumulation_steps": 1, "strategy": "ddp", "cpu": False, "gpu_ids": "all"}
    lines = [
        f"%env NBACCEL_{name.upper()}={','.join(map(str, v)) if isinstance(v, tuple) else v}"
        for name, default in defaults.items()
        if (v := chosen.get(name, default)) != default
    ]
    argument = f', mixed_precision="{precision}"' * (precision != "no")
    option = f" --mixed-precision {precision}" * (precision != "no")
    lines += [
        f"notebook_launcher(train, num_processes={ranks}{argument})",
        f"# or begin a cell with: %%distributed -n {ranks}{option}",
    ]
    return "\n".join(lines)


class ConfigWidget(widgets.VBox):  # type: ignore[misc]
    def __init__(self, machine: machine.Machine) -> None:
        self._machine = machine
        self._code, self._message = widgets.HTML(), widgets.HTML()
        self._form = Form(machine, resolve.resolve(), self._changed)
        actions = {
            "Apply": self._apply,
            "Save": self._save,
            "Start": self._start,
            "Stop": _control.stop,
            "Self-test": self._test,
        }
        self._buttons = [self._button(name, action) for name, action in actions.items()]
        self._buttons[0].button_style = "success"
        heading = widgets.HTML(f"<b>nbaccel</b> &nbsp; {escape(machine.describe())}")
        buttons = widgets.HBox(self._buttons, layout={"margin": "8px 0 0 104px"})
        super().__init__([heading, *self._form.rows, buttons, self._message, self._code])
        self._show_code()

    def _button(self, name: str, action: Callable[[], str]) -> Any:
        def clicked(_: Any) -> None:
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
        style = "margin:4px 0 0 104px;line-height:1.5;white-space:pre-wrap"
        self._message.value = f'<div role="status" style="{style}">{escape(text)}</div>'

    def _changed(self) -> None:
        self._say("Not applied yet.")
        self._show_code()

    def _show_code(self) -> None:
        style = "margin:0;line-height:1.5;user-select:all;color:inherit;background:none"
        code = f'<pre style="{style}">{escape(equivalent_code(self._form.chosen()))}</pre>'
        self._code.value = (
            f'<div style="margin-left:104px">{quiet("The same in code:")}{code}</div>'
        )

    def _apply(self) -> str:
        chosen = self._form.chosen()
        plan.for_settings(resolve.resolve(**chosen))  # refuses before anything has changed
        resolve.set_notebook_defaults(**chosen)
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
        return f"Applied, and saved to {files.save(replace(stored, **chosen))}."

    def _start(self) -> str:
        self._apply()
        if (running := _control.running()) is not None:
            return f"Already running: {_status.heading(running)} Stop them to start anew."
        return f"Running: {_status.heading(_control.ensure(sources.ipython_shell()))}"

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
