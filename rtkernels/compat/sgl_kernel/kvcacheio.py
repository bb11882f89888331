"""Copies of cache rows of `item_size` bytes, to and from pinned memory.

In the names, `pf` is a page-first pool, whose rows of all layers take `layout_dim` bytes together,
`ph` one of `[pages, heads, page_size, layers, head_dim]`, and `lf` a pool per layer. A `*_layers`
argument holds those pools' addresses.
"""

from collections.abc import Sequence

import torch

import rtkernels as rk
from rtkernels.compat._tensors import counting
from rtkernels.compat.flashinfer._layouts import on_device

BLOCK_WARPS = 16  # of our kernel


def _max_blocks(block_quota: int, num_warps_per_block: int) -> int:
    return -(-block_quota * num_warps_per_block // BLOCK_WARPS)


def _rows(pool: torch.Tensor, *row_shape: int) -> torch.Tensor:
    return pool.view(-1).view(torch.uint8).view(-1, *row_shape)


@torch.library.custom_op("rtkernels_compat::layer_addresses", mutates_args=())
def _layer_addresses(pool: torch.Tensor, like: torch.Tensor, item_size: int) -> torch.Tensor:
    """Where each layer of a page-first pool starts. An op, since a traced pool has no memory."""
    if like.is_cuda and not (pool.is_cuda or pool.is_pinned()):
        raise ValueError("a page-first pool is in host memory that is not pinned")
    start = pool.data_ptr()
    return torch.arange(start, start + len(like) * item_size, item_size, device=like.device)


@_layer_addresses.register_fake
def _(pool: torch.Tensor, like: torch.Tensor, item_size: int) -> torch.Tensor:
    return like.new_empty(len(like), dtype=torch.int64)


def _first_layers(addresses: torch.Tensor, num_layers: int) -> torch.Tensor:
    if not 0 <= num_layers <= len(addresses):
        raise ValueError(f"num_layers is {num_layers}, but there are {len(addresses)} addresses")
    return addresses[:num_layers]


def copy_to_gpu_no_ce(input: torch.Tensor, output: torch.Tensor) -> None:
    """Upload up to 4,000 bytes without the copy engine."""
    rk.serving.upload_small(input, output)


def transfer_kv_per_layer_mla(
    src: torch.Tensor,
    dst: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`dst[dst_indices] = src[src_indices]`."""
    pools = _rows(src, item_size), _rows(dst, item_size)
    max_blocks = _max_blocks(block_quota, num_warps_per_block)
    rk.serving.transfer_kv(*pools, src_indices, dst_indices, max_blocks=max_blocks)


def transfer_kv_per_layer_mla_pf_lf(
    src: torch.Tensor,
    dst: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    item_size: int,
    src_layout_dim: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`dst[dst_indices] = src[src_indices, layer_id]`."""
    rk.serving.transfer_kv(
        _rows(src, src_layout_dim // item_size, item_size),
        _rows(dst, item_size),
        src_indices,
        dst_indices,
        src_layout="page_first",
        layer=layer_id,
        max_blocks=_max_blocks(block_quota, num_warps_per_block),
    )


def transfer_kv_all_layer_mla(
    src_layers: torch.Tensor,
    dst_layers: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    num_layers: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`dst[layer][dst_indices] = src[layer][src_indices]` for each layer."""
    rk.serving.transfer_kv_by_address(
        _first_layers(src_layers, num_layers),
        _first_layers(dst_layers, num_layers),
        src_indices,
        dst_indices,
        page_bytes=item_size,
        max_blocks=_max_blocks(block_quota, num_warps_per_block),
    )


def transfer_kv_all_layer_mla_lf_pf(
    src_layers: torch.Tensor,
    dst: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    dst_layout_dim: int,
    num_layers: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`dst[dst_indices, layer] = src[layer][src_indices]` for each layer."""
    sources = _first_layers(src_layers, num_layers)
    rk.serving.transfer_kv_by_address(
        sources,
        _layer_addresses(dst, sources, item_size),
        src_indices,
        dst_indices,
        page_bytes=item_size,
        dst_stride=dst_layout_dim,
        max_blocks=_max_blocks(block_quota, num_warps_per_block),
    )


def transfer_kv_per_layer(
    src_k: torch.Tensor,
    dst_k: torch.Tensor,
    src_v: torch.Tensor,
    dst_v: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_per_layer_mla` for keys, and for values."""
    shared = src_indices, dst_indices, item_size, block_quota, num_warps_per_block
    transfer_kv_per_layer_mla(src_k, dst_k, *shared)
    transfer_kv_per_layer_mla(src_v, dst_v, *shared)


def transfer_kv_per_layer_pf_lf(
    src_k: torch.Tensor,
    dst_k: torch.Tensor,
    src_v: torch.Tensor,
    dst_v: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    item_size: int,
    src_layout_dim: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_per_layer_mla_pf_lf` for keys, and for values."""
    sizes = layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block
    transfer_kv_per_layer_mla_pf_lf(src_k, dst_k, src_indices, dst_indices, *sizes)
    transfer_kv_per_layer_mla_pf_lf(src_v, dst_v, src_indices, dst_indices, *sizes)


def transfer_kv_all_layer(
    src_k_layers: torch.Tensor,
    dst_k_layers: torch.Tensor,
    src_v_layers: torch.Tensor,
    dst_v_layers: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    num_layers: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_all_layer_mla` for keys, and for values."""
    shared = src_indices, dst_indices, item_size, num_layers, block_quota, num_warps_per_block
    transfer_kv_all_layer_mla(src_k_layers, dst_k_layers, *shared)
    transfer_kv_all_layer_mla(src_v_layers, dst_v_layers, *shared)


def transfer_kv_all_layer_lf_pf(
    src_k_layers: torch.Tensor,
    dst_k: torch.Tensor,
    src_v_layers: torch.Tensor,
    dst_v: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    dst_layout_dim: int,
    num_layers: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_all_layer_mla_lf_pf` for keys, and for values."""
    sizes = item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block
    transfer_kv_all_layer_mla_lf_pf(src_k_layers, dst_k, src_indices, dst_indices, *sizes)
    transfer_kv_all_layer_mla_lf_pf(src_v_layers, dst_v, src_indices, dst_indices, *sizes)


def transfer_kv_per_layer_ph_lf(
    src_k: torch.Tensor,
    dst_k: torch.Tensor,
    src_v: torch.Tensor,
    dst_v: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    item_size: int,
    src_layout_dim: int,
    page_size: int,
    head_num: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_per_layer_pf_lf`, with a row for each head."""
    rows = _head_rows(src_indices, page_size, head_num), _head_rows(dst_indices, 1, head_num)
    sizes = item_size // head_num, src_layout_dim // head_num, block_quota, num_warps_per_block
    transfer_kv_per_layer_pf_lf(src_k, dst_k, src_v, dst_v, *rows, layer_id, *sizes)


def transfer_kv_all_layer_lf_ph(
    src_k_layers: torch.Tensor,
    dst_k: torch.Tensor,
    src_v_layers: torch.Tensor,
    dst_v: torch.Tensor,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    item_size: int,
    dst_layout_dim: int,
    num_layers: int,
    page_size: int,
    head_num: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_all_layer_lf_pf`, with a row for each head."""
    rows = _head_rows(src_indices, 1, head_num), _head_rows(dst_indices, page_size, head_num)
    sizes = item_size // head_num, dst_layout_dim // head_num, num_layers
    pools = src_k_layers, dst_k, src_v_layers, dst_v
    transfer_kv_all_layer_lf_pf(*pools, *rows, *sizes, block_quota, num_warps_per_block)


def _head_rows(tokens: torch.Tensor, page_size: int, heads: int) -> torch.Tensor:
    """Each token's rows in `[pages, heads, page_size]`."""
    first = tokens // page_size * (heads * page_size) + tokens % page_size
    return (first[:, None] + page_size * counting(heads, tokens.device)).flatten()


def transfer_embedding_ranges_direct(
    src: torch.Tensor,
    dst: torch.Tensor,
    src_starts: Sequence[int],
    dst_starts: Sequence[int],
    lengths: Sequence[int],
) -> None:
    """Copy runs of rows, by the copy engine as in sgl-kernel."""
    runs = list(zip(src_starts, dst_starts, lengths, strict=True))
    for source, target, count in runs:
        if min(source, target, count, len(src) - source - count, len(dst) - target - count) < 0:
            raise ValueError(
                f"a run has {count} rows from {source} to {target};"
                f" src has {len(src)} rows, and dst {len(dst)}"
            )
    for source, target, count in runs:
        dst[target : target + count].copy_(src[source : source + count], non_blocking=True)


def transfer_kv_direct(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    """`dst[dst_indices] = src[src_indices]` for each pair of pools, with indices from anywhere."""
    indices = _on_gpu(src_indices), _on_gpu(dst_indices)
    for src, dst in zip(src_layers, dst_layers, strict=True):
        rk.serving.transfer_kv(src, dst, *indices)


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    """From one or two pools of `[pages, layers, page_size, ...]`, to so many runs of layers."""
    for pool, layer, rows in _page_first_rows(src_ptrs, dst_ptrs, src_indices, layer_id, page_size):
        rk.serving.transfer_kv(pool, layer, rows, _on_gpu(dst_indices))


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    """The other way, from the first layer on."""
    src_indices = _on_gpu(src_indices)
    for pool, layer, rows in _page_first_rows(dst_ptrs, src_ptrs, dst_indices, 0, page_size):
        rk.serving.transfer_kv(layer, pool, src_indices, rows)


def _on_gpu(indices: torch.Tensor) -> torch.Tensor:
    return on_device(indices).flatten()


def _page_first_rows(
    pools: Sequence[torch.Tensor],
    layers: Sequence[torch.Tensor],
    tokens: torch.Tensor,
    first_layer: int,
    page_size: int,
) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each layer: its pool as rows from that layer's first on, itself, and the tokens' rows."""
    tokens, count = _on_gpu(tokens), len(layers) // len(pools)
    if not 0 <= first_layer <= pools[0].shape[1] - count:
        raise ValueError(f"the pool has {pools[0].shape[1]} layers; expected {first_layer + count}")
    rows = tokens // page_size * (pools[0].shape[1] * page_size) + tokens % page_size
    return [
        (
            pools[i // count].view(-1, *layer.shape[1:])[(first_layer + i % count) * page_size :],
            layer,
            rows,
        )
        for i, layer in enumerate(layers)
    ]
