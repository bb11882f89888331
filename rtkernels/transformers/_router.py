"""Routers that give logits, weights and ids, as those beside an experts interface do."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module, functional

import rtkernels as rk
from rtkernels.transformers._attention import NAME
from rtkernels.transformers._experts import is_on_interface
from rtkernels.transformers._probe import holds_weights_besides, normal, same, twin_of
from rtkernels.transformers._replacement import (
    HALVES,
    Context,
    Replacement,
    has_dense_rows,
    is_plain,
    is_watched,
)

MAX_EXPERTS, MAX_GROUPS = 2048, 32
PROBE_TOKENS = 16
SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}
TABLE = "tid2eid"  # a buffer with each token's experts, in a router that also takes the token ids


class RouterFacts(NamedTuple):
    config: Any  # the experts': only ours take int32 ids and float32 weights
    scoring: str
    renormalize: bool  # unless the module has a `norm_topk_prob`
    group_score: str
    has_float32_logits: bool = False


def _options(router: Module, facts: RouterFacts, token_ids: Any = None) -> dict[str, Any]:
    """For `rk.moe_route`. They are read at each call, as the module's own code would."""
    state = vars(router)
    return dict(
        top_k=router.top_k,
        scoring=facts.scoring,
        bias=router._buffers.get("e_score_correction_bias"),
        num_groups=state.get("num_group") or 1,
        top_groups=state.get("topk_group") or 1,
        group_score=facts.group_score,
        renormalize=bool(state.get("norm_topk_prob", facts.renormalize)),
        scale=float(state.get("routed_scaling_factor", 1.0)),
        picks=None if token_ids is None else router._buffers[TABLE][token_ids.reshape(-1)],
    )


def _formula(logits: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Every expert's weight, which is zero unless it is chosen."""
    scores = SCORINGS[options["scoring"]](logits)
    ranked = scores if options["bias"] is None else scores + options["bias"]
    groups = ranked.unflatten(-1, (options["num_groups"], -1))
    best = groups.topk(2 if options["group_score"] == "top2" else 1).values.sum(-1)
    is_kept = best >= best.topk(options["top_groups"]).values[:, -1:]
    ids = groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1).topk(options["top_k"])[1]
    ids = ids if options["picks"] is None else options["picks"]
    weights = torch.zeros_like(scores).scatter(-1, ids, scores.gather(-1, ids))
    total = weights.sum(-1, keepdim=True) if options["renormalize"] else 1
    return weights / total * options["scale"]


class Router(Replacement):
    _facts: RouterFacts

    def _description(self) -> str:
        return "linear and moe_route"

    @classmethod
    def recognise(cls, module: Module, context: Context) -> RouterFacts | None:
        if "top_k" not in vars(module) or holds_weights_besides(module) or context.parent is None:
            return None
        experts = next(filter(is_on_interface, context.parent.modules()), None)
        count, hidden = module.weight.shape
        if experts is None or count > MAX_EXPERTS or vars(module).get("num_group", 1) > MAX_GROUPS:
            return None
        twin, x = twin_of(module), normal(PROBE_TOKENS, hidden) * hidden**-0.5
        token_ids = [torch.randperm(PROBE_TOKENS)] if TABLE in twin._buffers else []
        for bias in filter(torch.is_floating_point, twin._buffers.values()):
            bias /= 8  # lest it alone decide
        if token_ids:
            twin._buffers[TABLE] = normal(PROBE_TOKENS, count).topk(twin.top_k).indices
        logits, weights, ids = twin(x, *token_ids)
        if not same(logits, functional.linear(x, twin.weight, twin._parameters.get("bias"))):
            return None
        found = torch.zeros_like(logits).scatter(-1, ids, weights)
        is_float32 = twin_of(twin).bfloat16()(x.bfloat16(), *token_ids)[0].dtype == torch.float32
        for scoring, renormalize, group_score in itertools.product(
            SCORINGS, (True, False), ("max", "top2")
        ):
            facts = RouterFacts(experts.config, scoring, renormalize, group_score, is_float32)
            if same(found, _formula(logits, _options(twin, facts, *token_ids))):
                return facts
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight, facts = self.weight, self._facts
        is_usual = len(args) == 1 + (TABLE in self._buffers) and not kwargs
        fits = is_usual and has_dense_rows(args[0], HALVES) and is_plain(weight)
        fits = fits and not is_watched(*self._modules.values())
        if not fits or facts.config._experts_implementation != NAME:
            return super().forward(*args, **kwargs)
        x, bias = args[0].reshape(-1, weight.shape[1]), self._parameters.get("bias")
        if weight.dtype == x.dtype:
            out_dtype = torch.float32 if facts.has_float32_logits else None
            logits = rk.linear(x, weight, bias=bias, out_dtype=out_dtype)
        else:  # the model keeps it in float32
            logits = rk.router_logits(x, weight, bias=bias)
        return logits, *rk.moe_route(logits, **_options(self, facts, *args[1:]))
