"""The best keys of each row's own window of scores, for token-level sparse attention."""

import torch
from torch import Tensor

import rtkernels as rk
from rtkernels.compat._tensors import counting


def best_in_windows(
    scores: Tensor, lengths: Tensor, k: int, starts: Tensor | None, keeps_later: bool = False
) -> Tensor:
    """int32 `[rows, k]`: the places within each window in ascending order, and then -1."""
    width = scores.shape[1]
    starts = torch.zeros_like(lengths) if starts is None else starts
    starts, ends, columns = (
        starts[:, None],
        (starts + lengths)[:, None],
        counting(width, scores.device),
    )
    least = torch.finfo(scores.dtype).min  # so that whatever is in a window beats all outside it
    scores = scores.nan_to_num(least, torch.inf, least)
    scores.masked_fill_((columns < starts) | (columns >= ends), -torch.inf)
    values, best = rk.top_k(scores.flip(1) if keeps_later else scores, min(k, width), sorted=False)
    if keeps_later:
        values, best = values.flip(1), width - 1 - best.flip(1)
    skipped = (best < starts).sum(1, keepdim=True)  # what fills up a short window may precede it
    places = torch.where(values > -torch.inf, best - starts, -1).int()
    places = places.gather(1, (counting(best.shape[1], best.device) + skipped) % best.shape[1])
    return torch.nn.functional.pad(places, (0, k - best.shape[1]), value=-1)


def after_offsets(places: Tensor, offsets: Tensor) -> Tensor:
    return torch.where(places < 0, -1, places + offsets[:, None]).int()


def through_table(
    places: Tensor,
    table: Tensor,
    requests: Tensor,
    first_pages: Tensor | int = 0,
    page_size: int = 1,
) -> Tensor:
    """The slot of each place, by its row's request. One that the table lacks gives -1."""
    entries, requests = places // page_size + first_pages, requests[:, None]
    is_known = (places >= 0) & (entries >= 0) & (entries < table.shape[1])
    is_known = is_known & (requests >= 0) & (requests < table.shape[0])
    pages = table[requests * is_known, entries * is_known]
    return torch.where(is_known & (pages >= 0), pages * page_size + places % page_size, -1).int()
