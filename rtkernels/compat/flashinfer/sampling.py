"""Drawing tokens, and filtering their distributions. Options are a number or one per row."""

import math
from typing import Any

import torch
from torch import Generator, Tensor

import rtkernels as rk
from rtkernels.compat.flashinfer.jit.core import gen_module

MAX_SEED = 2**62

gen_sampling_module = gen_module


def softmax(
    logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rk.softmax`, except that a temperature of 0 makes a row uniform."""
    if isinstance(temperature, Tensor):
        temperature = temperature.float().masked_fill(temperature == 0, math.inf)
    else:
        temperature = 1.0 if temperature is None else temperature or math.inf
    return rk.softmax(logits, temperature=temperature)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """`rk.filter_logits`."""
    return rk.filter_logits(logits, top_k=as_option("top_k", top_k))


def top_k_renorm_probs(
    probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False
) -> Tensor:
    """`rk.filter_probs` by count."""
    return rk.filter_probs(probs, top_k=as_option("top_k", top_k))


def top_p_renorm_probs(
    probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False
) -> Tensor:
    """`rk.filter_probs` by mass."""
    return rk.filter_probs(probs, top_p=as_option("top_p", top_p))


top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """`rk.sample` from each row, or from each row that `indices` lists."""
    return sample_rows(logits, "logits", indices, generator, check_nan, seed, offset)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """`sampling_from_logits` for probabilities."""
    return sample_rows(probs, "probs", indices, generator, check_nan, seed, offset)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """With `indices`, an array of `top_k` has a value for each result."""
    return sample_rows(probs, "probs", indices, generator, check_nan, seed, offset, top_k=top_k)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """With `indices`, an array of `min_p` has a value for each result."""
    return sample_rows(probs, "probs", indices, generator, check_nan, seed, offset, min_p=min_p)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """With `indices`, an array of `top_p` still has a value for each row of `probs`."""
    top_p = _by_result(top_p, indices)
    return sample_rows(probs, "probs", indices, generator, check_nan, seed, offset, top_p=top_p)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """With `indices`, both filters' arrays still have a value for each row of `logits`."""
    filters = _both_filters(top_k, top_p, indices, filter_apply_order)
    return sample_rows(logits, "logits", indices, generator, check_nan, seed, offset, **filters)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """`top_k_top_p_sampling_from_logits` for probabilities."""
    filters = _both_filters(top_k, top_p, indices, filter_apply_order)
    return sample_rows(probs, "probs", indices, generator, check_nan, seed, offset, **filters)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rk.verify_draft`: the tokens, how many drafts pass their own test, and how many are kept.

    Counters that are given are added to, and returned.
    """
    if draft_probs.dtype != target_probs.dtype:
        draft_probs, target_probs = draft_probs.float(), target_probs.float()
    seed = _seed(generator, draft_probs.device)
    tokens, emitted, accepted = rk.verify_draft(
        draft_token_ids,
        target_probs,
        seed=seed,
        offset=0,
        draft_probs=draft_probs,
        return_passed=True,
    )
    if maybe_output_accepted_token_num is not None:
        accepted = maybe_output_accepted_token_num.add_(accepted)
    if maybe_output_emitted_draft_token_num is not None:
        emitted = maybe_output_emitted_draft_token_num.add_(emitted)
    return tokens, accepted, emitted


def sample_rows(
    x: Tensor,
    input: str,
    indices: Tensor | None,
    generator: Generator | None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    **filters: Any,
) -> Tensor:
    if check_nan and torch.compiler.is_compiling():
        torch._assert_async(~x.isnan().any(), f"{input} contains NaN")
    elif check_nan and x.isnan().any():
        raise ValueError(f"{input} contains NaN")
    if seed is None or offset is None:
        seed, offset = _seed(generator, x.device), 0
    options = {name: as_option(name, value) for name, value in filters.items()}
    return rk.sample(
        x, seed=_bits(seed), offset=_bits(offset), input=input, rows=indices, **options
    )


def _seed(generator: Generator | None, device: torch.device) -> Tensor:
    """Drawn on the device, so that the generator advances, also when a graph is replayed."""
    if generator is None:
        return torch.randint(MAX_SEED, (), device=device)
    return torch.randint(MAX_SEED, (), device=device, generator=generator)


def _bits(x: Any) -> Any:
    """One value for all rows may come in a tensor of one."""
    return x.long().squeeze() if isinstance(x, Tensor) and x.ndim else x


def _both_filters(
    top_k: Tensor | int, top_p: Tensor | float, indices: Tensor | None, order: str
) -> dict[str, Any]:
    if order not in ("top_k_first", "joint"):
        raise ValueError(f"filter_apply_order is {order!r}; expected top_k_first or joint")
    top_k, top_p = _by_result(top_k, indices), _by_result(top_p, indices)
    return dict(top_k=top_k, top_p=top_p, joint=order == "joint")


def _by_result(option: Any, indices: Tensor | None) -> Any:
    if indices is None or not isinstance(option, Tensor) or option.ndim == 0:
        return option
    return rk.gather_rows(option[:, None], indices)[:, 0]


def as_option(name: str, value: Any) -> Any:
    """In the dtype that the ops take."""
    if not isinstance(value, Tensor):
        return value
    return value.int() if name == "top_k" else value.float()
