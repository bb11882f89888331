"""Finds the model's parameters among a checkpoint's quantized weights.

It follows transformers' own rules for renaming and converting. They take plain tensors, so a rule
that cuts or reorders a matrix is run on the numbers of its rows.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

import rtkernels as rk
from rtkernels import checkpoints
from rtkernels.checkpoints import Fetch, StoredWeight
from rtkernels.transformers import _experts

# One matrix of one expert, by the names that checkpoints have for it; from GGUF, that of all.
_EXPERT = re.compile(r"(.+)\.(\d+|all)\.(gate_proj|w1|up_proj|w3|down_proj|w2)\.weight")
_ROLES = dict(w1="gate_proj", w3="up_proj", w2="down_proj")
_LAYER = re.compile(r".*?\.\d+\.")
_MOVE_ROWS = {"Chunk", "Split", "Interleave", "PermuteForRope"}

Parts = dict[Any, StoredWeight]  # of one parameter: by expert and role, or by a rule's pattern
Reader = Callable[[Fetch], rk.Quantized]


class Located(NamedTuple):
    """How to read one parameter, as `[..., out_features, in_features]`."""

    read: Reader
    bits: int
    is_split: bool = False  # gates come before ups, however the module would order them


class Locator:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.rule_of = {key: rule for rule in self.converters for key in rule.source_patterns}
        self.model, self.parameters = model, model.state_dict()
        self.layers = {found[0] for name in self.parameters if (found := _LAYER.match(name))}

    def locate(self, weights: Mapping[str, StoredWeight]) -> dict[str, Located]:
        """Leaves out the layers that the model lacks, such as those that predict further tokens."""
        located: dict[str, Located] = {}
        experts: dict[str, Parts] = {}
        converted: dict[str, Parts] = {}
        for name, stored in weights.items():
            target, pattern = self.renamed(name)
            if target in self.parameters and pattern is None:
                located[target] = Located(stored.read, stored.bits)
            elif (found := _EXPERT.fullmatch(name)) and (stack := self._stack_for(found)):
                experts.setdefault(stack, {})[found[2], _ROLES.get(found[3], found[3])] = stored
            elif target in self.parameters:
                converted.setdefault(target, {})[pattern] = stored
            elif self._is_in_a_layer(target):
                raise self._refusal(name)
        for target, parts in experts.items():
            read = functools.partial(_read_experts, target, len(self.parameters[target]), parts)
            located[target] = Located(read, _bits(parts), is_split=True)
        for target, parts in converted.items():
            if not (readers := self._readers(target, parts)):
                raise self._refusal(next(iter(parts.values())).tensors[0])
            located |= {name: Located(read, _bits(parts)) for name, read in readers.items()}
        return located

    def renamed(self, name: str, convert: bool = True) -> tuple[str, str | None]:
        """transformers' name for a tensor, and the pattern of any rule that converts it."""
        context = self.model.base_model_prefix, self.parameters
        ruled = rename_source_key(name, self.renamings, self.converters * convert, *context)
        plain = rename_source_key(name, [], [], *context)
        return plain if ruled[0] not in self.parameters and plain[0] in self.parameters else ruled

    def _stack_for(self, expert: re.Match[str]) -> str | None:
        is_down = _ROLES.get(expert[3], expert[3]) == "down_proj"
        for fused in ["down_proj"] if is_down else ["gate_up_proj", "up_proj"]:
            target, _ = self.renamed(f"{expert[1]}.{fused}", convert=False)
            if target in self.parameters:
                module = self.model.get_submodule(target.rpartition(".")[0])
                return target if _experts.is_on_interface(module) else None
        return None

    def _is_in_a_layer(self, name: str) -> bool:
        names = name, f"{self.model.base_model_prefix}.{name}"
        return any((found := _LAYER.match(each)) and found[0] in self.layers for each in names)

    def _readers(self, target: str, parts: Parts) -> dict[str, Reader]:
        """For each result of the rule that makes `target`; none if codes cannot follow it."""
        rule, shape = self.rule_of[next(iter(parts))], self.parameters[target].shape
        if parts.keys() != set(rule.source_patterns) or "*" in rule.source_patterns[0]:
            return {}
        read = functools.partial(_read_joined, [parts[each] for each in rule.source_patterns])
        steps, first = {type(step).__name__ for step in rule.operations}, rule.operations[0]
        is_by_rows = all(getattr(step, "dim", 0) == len(shape) - 2 for step in rule.operations)
        if steps == {"Concatenate"} and is_by_rows:
            return {target: read}
        if steps == {"Transpose"} and len(shape) == 3 and {first.dim0, first.dim1} == {1, 2}:
            return {target: functools.partial(_read_transposed, read, first.check_dims and shape)}
        if steps <= _MOVE_ROWS and is_by_rows:
            traced = self._trace_rows(rule, target).items()
            return {name: functools.partial(_read_rows, read, *rows) for name, rows in traced}
        return {}

    def _trace_rows(self, rule: Any, target: str) -> dict[str, tuple[int, torch.Tensor]]:
        """For each result of a rule: the rows that its source has, and those that it takes."""
        prefix, _, suffix = target.rpartition(rule.target_patterns[0])
        names = {pattern: prefix + pattern + suffix for pattern in rule.target_patterns}
        count = sum(self.parameters[name].shape[-2] for name in names.values())
        shape = [1] * (self.parameters[target].ndim - 2) + [count, 1]
        rows = {rule.source_patterns[0]: torch.arange(count, device="cpu").view(shape)}
        patterns = dict(source_patterns=rule.source_patterns, target_patterns=rule.target_patterns)
        context = dict(full_layer_name=target, model=self.model, config=self.model.config)
        for step in rule.operations:
            rows = step.convert(rows, **patterns, **context)
        return {name: (count, rows[pattern].flatten()) for pattern, name in names.items()}

    def _refusal(self, name: str) -> ValueError:
        kind = type(self.model).__name__
        return ValueError(f"{name} is quantized, and rtkernels cannot fit it into a {kind}")


def _bits(parts: Parts) -> int:
    return max(stored.bits for stored in parts.values())


def _read_joined(sources: Sequence[StoredWeight], fetch: Fetch) -> rk.Quantized:
    return checkpoints.concatenate([source.read(fetch) for source in sources])


def _read_experts(target: str, count: int, parts: Parts, fetch: Fetch) -> rk.Quantized:
    name = target.rpartition(".")[2]
    roles = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]

    def read(expert: str) -> rk.Quantized:
        if lacking := [role for role in roles if (expert, role) not in parts]:
            raise ValueError(f"the checkpoint has no quantized {lacking[0]} for expert {expert}")
        return _read_joined([parts[expert, role] for role in roles], fetch)

    if ("all", roles[0]) in parts:
        return read("all")
    return checkpoints.stack([read(str(expert)) for expert in range(count)])


def _read_transposed(read: Reader, unless_shape: Any, fetch: Fetch) -> rk.Quantized:
    weight = read(fetch)
    return weight if weight.shape == unless_shape else checkpoints.transpose(weight)


def _read_rows(read: Reader, count: int, rows: torch.Tensor, fetch: Fetch) -> rk.Quantized:
    if (weight := read(fetch)).shape[-2] != count:
        raise ValueError(f"the checkpoint has {weight.shape[-2]} rows, and the config {count}")
    return checkpoints.take_rows(weight, rows.to(weight.values.device))
