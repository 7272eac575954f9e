"""The widget's inputs: settings go in, and the user's choices come out."""

from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets as widgets

from nbaccel._config.mesh_shape import PREFIX, REST, MeshShape
from nbaccel._config.settings import Settings
from nbaccel.magics._widget.machine import Machine

_LABEL = {"description_width": "96px"}
_DIMENSIONS = {"tp": "Tensor", "pp": "Pipeline", "cp": "Context"}


def quiet(text: str) -> str:
    return f'<span style="opacity:.7;font-size:.92em">{escape(text)}</span>'


def _row(label: str, *children: Any) -> Any:
    # Plain boxes only: tabs and accordions are fragile on Colab.
    layout = {"width": "96px", "flex": "none", "display": "flex", "justify_content": "flex-end"}
    title = widgets.Label(label, layout={**layout, "margin": "2px 6px 2px 2px"})
    return widgets.HBox([title, widgets.HBox(children, layout={"flex_flow": "row wrap"})])


class Choice:
    """One of several. Unlike in a dropdown, each option can be disabled by itself."""

    def __init__(self, label: str, names: list[str], changed: Callable[[], None]) -> None:
        self.value, self._changed, self._busy = names[0], changed, False
        self.buttons = {
            name: widgets.ToggleButton(description=name, layout={"width": "96px"}) for name in names
        }
        self._reasons = widgets.HTML(layout={"margin": "2px 8px"})
        self.box = _row(label, *self.buttons.values(), self._reasons)
        for button in self.buttons.values():
            button.observe(self._pressed, "value")

    def offer(self, reasons: Mapping[str, str | None], wanted: str | None = None) -> None:
        """Disable each option that has a reason, and move off it if it was chosen."""
        for name, button in self.buttons.items():
            button.disabled, button.tooltip = bool(reasons[name]), reasons[name] or ""
        self._reasons.value = quiet(" ".join(f"No {n}: {r}." for n, r in reasons.items() if r))
        possible = [name for name, reason in reasons.items() if not reason] or [self.value]
        self._select(
            wanted if wanted in possible else self.value if self.value in possible else possible[0]
        )

    def _select(self, chosen: str) -> None:
        self.value, self._busy = chosen, True
        for name, button in self.buttons.items():
            button.value, button.button_style = name == chosen, "primary" * (name == chosen)
        self._busy = False

    def _pressed(self, change: Any) -> None:
        if not self._busy:
            self._select(self.value if change.owner.disabled else change.owner.description)
            self._changed()


class Form:
    def __init__(self, machine: Machine, settings: Settings, changed: Callable[[], None]) -> None:
        self._machine, self._changed, self._shared = machine, changed, settings.share_gpus
        everything = range(len(machine.gpus))
        used = () if settings.cpu else everything if settings.gpu_ids is None else settings.gpu_ids
        self._gpus = [
            widgets.Checkbox(index in used, description=f"{index}: {gpu.name}", indent=False)
            for index, gpu in enumerate(machine.gpus)
        ]
        counts = machine.process_counts(self._gpu_ids, self._shared)
        wanted = settings.processes_per_machine or len(self._gpu_ids) or machine.tpu_cores or 1
        if not (self._gpu_ids or machine.tpu_cores):
            counts = sorted({*counts, wanted})
        field = {"style": _LABEL, "layout": {"width": "200px"}}
        self._processes = widgets.Dropdown(
            description="Processes",
            options=counts,
            value=wanted if wanted in counts else counts[-1],
            **field,
        )
        self._steps = widgets.BoundedIntText(
            settings.gradient_accumulation_steps,
            min=1,
            max=10**6,
            description="Accumulation",
            **field,
        )
        self._precision = Choice("Precision", list(machine.precisions(())), changed)
        self._precision.offer(machine.precisions(self._gpu_ids), settings.mixed_precision)
        self._strategy = Choice("Strategy", list(machine.strategies()), changed)
        self._strategy.offer(machine.strategies(), settings.strategy)
        self._section = dict(settings.parallelism_config)
        shape = MeshShape.asked(self._section)
        self._sizes = {
            name: widgets.BoundedIntText(
                getattr(shape, name), min=1, max=2**20, description=label, **field
            )
            for name, label in _DIMENSIONS.items()
        }
        self._first = self._layout()
        for each in (self._processes, self._steps, *self._sizes.values()):
            each.observe(lambda _: changed(), "value")
        for box in self._gpus:
            box.observe(self._gpus_changed, "value")
        no_gpus = [widgets.HTML(quiet("None were found."))]
        hint = widgets.HTML(quiet("Parallelism, in ranks. 1 is off."), layout={"margin": "2px 8px"})
        self.rows = [
            self._processes,
            _row("GPUs", *(self._gpus or no_gpus)),
            self._precision.box,
            self._steps,
            self._strategy.box,
            widgets.HBox([*self._sizes.values(), hint], layout={"flex_flow": "row wrap"}),
        ]

    @property
    def _gpu_ids(self) -> tuple[int, ...]:
        return tuple(index for index, box in enumerate(self._gpus) if box.value)

    def _gpus_changed(self, _: Any) -> None:
        self._processes.options = self._machine.process_counts(self._gpu_ids, self._shared)
        self._processes.value = len(self._gpu_ids) or 1
        self._precision.offer(self._machine.precisions(self._gpu_ids))
        self._changed()

    def _layout(self) -> tuple[Any, ...]:
        return self._processes.value, self._strategy.value, *(s.value for s in self._sizes.values())

    def _mesh(self) -> dict[str, Any]:
        """The strategy takes the ranks that the form's sizes leave over."""
        if self._layout() == self._first:
            return self._section
        shape = MeshShape(**{name: size.value for name, size in self._sizes.items()})
        if shape == MeshShape() and not self._section:
            return {}
        if shape != MeshShape():
            rest = "dp_shard" if self._strategy.value == "fsdp" else "dp_replicate"
            shape = shape._replace(**{rest: REST})
        return self._section | {f"{PREFIX}{n}_size": size for n, size in shape._asdict().items()}

    def chosen(self) -> dict[str, Any]:
        """The choices, under the settings' names."""
        chosen = {
            "num_processes": self._processes.value,
            "mixed_precision": self._precision.value,
            "gradient_accumulation_steps": self._steps.value,
            "strategy": self._strategy.value,
        }
        if mesh := self._mesh():
            chosen["parallelism_config"] = mesh
        if self._gpus:
            some = 0 < len(self._gpu_ids) < len(self._gpus)
            chosen.update(cpu=not self._gpu_ids, gpu_ids=self._gpu_ids if some else "all")
        return chosen
