"""Says how tensor parallelism divides each module of a model. It changes nothing."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from nbaccel._bigmodel.quantizing import is_transposed
from nbaccel._bigmodel.weights import list_weights
from nbaccel._config.mesh_shape import divisors
from nbaccel.errors import ConfigError

COLWISE, GATHERED = "colwise", "colwise_gather_output"
ROWWISE, SPLIT = "rowwise", "rowwise_split_input"
VOCABULARY, WIDTH = "embedding_rowwise", "embedding_colwise"
SUMMED = "replicated_with_grad_allreduce"
_STYLES = (COLWISE, ROWWISE, GATHERED, SPLIT, VOCABULARY, WIDTH, SUMMED, "replicate")
_OLDER_NAMES = {"colwise_rep": GATHERED, "rowwise_rep": SPLIT}
_OF_EMBEDDINGS = {COLWISE: WIDTH, GATHERED: WIDTH, ROWWISE: VOCABULARY, SPLIT: VOCABULARY}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads", "num_kv_heads")
_OWN_HEAD_COUNTS = (*_HEAD_COUNTS, "n_heads", "n_kv_heads", "n_head", "nhead", "heads")

Plan = dict[nn.Module, Any]
"""One of the names above for each module, or a style of torch's that none of them stands for."""


def choose(model: nn.Module, given: Mapping[str, Any] | None, ranks: int) -> Plan:
    modules, plan = dict(model.named_modules()), Plan()
    rules = declared(model) if given is None else given
    parameters = [name for name, _ in model.named_parameters()]
    for pattern, style in rules.items():
        matches = re.compile(re.escape(pattern).replace(r"\*", "[^.]*")).fullmatch
        names = list(filter(matches, modules))
        if not names and (given is not None or any(map(matches, parameters))):
            raise ConfigError(
                f"The tensor-parallel plan has {pattern!r}, which matches no module of this "
                f"{type(model).__name__}. A * stands for one part of a name, as in 'blocks.*.up'."
            )
        for name in names:
            plan.update(_styled(name, modules[name], _named(style)))
            if _named(style) == COLWISE:
                _require_whole_heads(name, modules[name.rpartition(".")[0]], ranks)
    if not plan:
        raise ConfigError(
            f"{type(model).__name__} declares no plan for tensor parallelism. Give one, as in "
            'ParallelismConfig(tp_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}).'
        )
    _keep_ties(model, plan)
    return plan


def declared(model: nn.Module) -> dict[str, Any]:
    """The plans of the transformers models in `model`, or its own `_tp_plan`, by full names."""
    rules = {}
    for path, module in reversed(list(model.named_modules())):
        # Not `getattr`: a wrapper such as peft's passes on the plan of the model inside.
        own = vars(module).get("_tp_plan") or getattr(type(module), "_tp_plan", None) or {}
        rules.update({f"{path}.{key}".lstrip("."): style for key, style in own.items()})
    return rules


def _named(style: Any) -> Any:
    for name, plain in ((COLWISE, ColwiseParallel()), (ROWWISE, RowwiseParallel())):
        if type(style) is type(plain) and vars(style) == vars(plain):
            return name
    return _OLDER_NAMES.get(style, style) if isinstance(style, str) else style


def _styled(name: str, module: Any, style: Any) -> Iterator[tuple[nn.Module, Any]]:
    if not isinstance(style, ParallelStyle) and style not in _STYLES:
        raise ConfigError(
            f"The tensor-parallel style {style!r}, of {name}, is not supported. Give a tp_plan "
            f"that uses {', '.join(_STYLES)}, or torch's own styles."
        )
    is_linear = type(module).forward is nn.Linear.forward or is_transposed(module)
    if style == "replicate":
        return
    if isinstance(style, ParallelStyle) or style == SUMMED:
        yield module, style
    elif isinstance(module, nn.Embedding) and module.max_norm is None and not module.sparse:
        yield module, _OF_EMBEDDINGS.get(style, style)
    elif is_linear and style in _OF_EMBEDDINGS:
        yield module, style
    elif _is_plain_lora(module) and style in _OF_EMBEDDINGS:
        # The narrow side of an adapter stays whole.
        wide = module.lora_B if style in (COLWISE, GATHERED) else module.lora_A
        for part in (module.base_layer, *wide.values()):
            yield from _styled(name, part, style)
    elif style in (COLWISE, ROWWISE):  # With the others, its neighbours need not know.
        raise ConfigError(
            f"{name} is a {type(module).__name__}, which cannot be divided {style}. That takes "
            "a Linear, an Embedding, transformers' Conv1D or a plain LoRA layer."
        )


def _is_plain_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and not getattr(module, "lora_variant", None)


def head_counts(attention: nn.Module) -> dict[str, int]:
    """Its numbers of heads, under the names that it has for them. Empty if it is no attention."""
    found = {name: vars(attention).get(name) for name in _OWN_HEAD_COUNTS}
    if vars(attention).keys() & {"head_dim", "head_size"}:
        config = vars(attention).get("config")
        found |= {name: getattr(config, name) for name in _HEAD_COUNTS if hasattr(config, name)}
    return {name: count for name, count in found.items() if type(count) is int}


def _require_whole_heads(name: str, parent: nn.Module, ranks: int) -> None:
    counts = head_counts(parent)
    if uneven := [f"{key}={count}" for key, count in counts.items() if count % ranks]:
        sizes = [
            n for n in divisors(min(counts.values())) if not any(c % n for c in counts.values())
        ]
        raise ConfigError(
            f"tp_size={ranks} does not divide the heads of {name} ({', '.join(uneven)}). "
            f"tp_size can be {' or '.join(map(str, sizes))}."
        )


def cut_of(module: nn.Module, style: Any, attribute: str) -> int | None:
    """The dimension along which that parameter of `module` is divided, if it is."""
    if style in (VOCABULARY, WIDTH):
        return int(style == WIDTH) if attribute == "weight" else None
    if style not in (COLWISE, GATHERED, ROWWISE, SPLIT):
        return None
    by_outputs = style in (COLWISE, GATHERED)
    if attribute == "weight":
        return int(by_outputs == is_transposed(module))
    return 0 if by_outputs and attribute == "bias" else None


def _keep_ties(model: nn.Module, plan: Plan) -> None:
    """A tied weight is cut in one way, so a holder that the plan leaves out follows the others."""
    for weight in (each for each in list_weights(model) if len(each.slots) > 1):
        styles = [plan.get(slot.module) for slot in weight.slots]
        cuts = {cut_of(s.module, plan.get(s.module), s.attribute) for s in weight.slots}
        for slot in weight.slots if cuts - {None} == {0} else ():
            style = VOCABULARY if isinstance(slot.module, nn.Embedding) else GATHERED
            if slot.module not in plan:
                plan.update(_styled(slot.name, slot.module, style))
        cuts = {cut_of(s.module, plan.get(s.module), s.attribute) for s in weight.slots}
        if len(cuts) > 1 or any(isinstance(style, ParallelStyle) for style in styles):
            raise ConfigError(
                f"{' and '.join(weight.names)} are tied, and the plan would part them. Use "
                f"{VOCABULARY!r} and {GATHERED!r}, or leave them out of it."
            )
