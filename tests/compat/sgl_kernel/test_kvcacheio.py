import pytest
import torch

import rtkernels as rk
from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel import kvcacheio
from tests.compat.support import DEVICE, normal, tensor
from tests.support import ON_GPU

LAYERS, ROWS, ITEM_SIZE = 3, 10, 2 * 8 * 2
SRC, DST = [7, 0, 3], [1, 9, 2]
over_forms = pytest.mark.parametrize("form", ["", "_mla"])


def pools(rng, form, *leading, on_host):
    """Those of keys and values, or the one of latents."""
    made = [normal(rng, *leading, 2, 8) for _ in range(1 if form else 2)]
    return [pool.cpu().pin_memory() if on_host and ON_GPU else pool for pool in made]


def transfer(name, sources, destinations, *options):
    paired = [pool for pair in zip(sources, destinations, strict=True) for pool in pair]
    getattr(kvcacheio, name)(*paired, tensor(SRC), tensor(DST), *options)
    if ON_GPU:
        torch.cuda.synchronize()


def addresses(pools):
    return [tensor([layer.data_ptr() for layer in pool], torch.uint64) for pool in pools]


def after_transfer(src, dst):
    """For pools whose first axis is that of rows."""
    expected = dst.cpu().clone()
    expected[DST] = src.cpu()[SRC]
    return expected


@over_forms
@pytest.mark.parametrize("layer", [None, 2])
def test_one_layer_from_the_host(rng, form, layer):
    src = pools(rng, form, ROWS, *([LAYERS] if layer else []), on_host=True)
    dst = pools(rng, form, ROWS, on_host=False)
    expected = [
        after_transfer(s[:, layer] if layer else s, d) for s, d in zip(src, dst, strict=True)
    ]
    if layer:
        transfer(
            f"transfer_kv_per_layer{form}_pf_lf", src, dst, layer, ITEM_SIZE, LAYERS * ITEM_SIZE
        )
    else:
        transfer(f"transfer_kv_per_layer{form}", src, dst, ITEM_SIZE, 1, 4)
    assert all(got.cpu().equal(wanted) for got, wanted in zip(dst, expected, strict=True))


@pytest.mark.gpu
@over_forms
@pytest.mark.parametrize("is_page_first", [False, True])
def test_all_layers_to_the_host(rng, form, is_page_first):
    src = pools(rng, form, LAYERS, ROWS, on_host=False)
    dst = pools(rng, form, *((ROWS, LAYERS) if is_page_first else (LAYERS, ROWS)), on_host=True)
    by_row = dst if is_page_first else [pool.transpose(0, 1) for pool in dst]
    expected = [after_transfer(s.transpose(0, 1), d) for s, d in zip(src, by_row, strict=True)]
    if is_page_first:
        sizes = ITEM_SIZE, LAYERS * ITEM_SIZE, LAYERS
        transfer(f"transfer_kv_all_layer{form}_lf_pf", addresses(src), dst, *sizes)
    else:
        transfer(f"transfer_kv_all_layer{form}", addresses(src), addresses(dst), ITEM_SIZE, LAYERS)
    assert all(got.equal(wanted) for got, wanted in zip(by_row, expected, strict=True))


def test_more_layers_than_addresses_are_refused():
    table = tensor([4096])
    with pytest.raises(ValueError, match="num_layers is 2"):
        sgl_kernel.transfer_kv_all_layer_mla(table, table, tensor(SRC), tensor(DST), ITEM_SIZE, 2)


def test_copy_to_gpu_no_ce():
    values, out = torch.arange(72, dtype=torch.int32), torch.zeros(72, dtype=torch.int32).to(DEVICE)
    sgl_kernel.copy_to_gpu_no_ce(values, out)
    assert out.cpu().equal(values)


def test_get_sm_available():
    expected = torch.cuda.get_device_properties().multi_processor_count if ON_GPU else 8
    assert sgl_kernel.get_sm_available() == expected


@pytest.mark.gpu
def test_streams_of_green_contexts_run_torch_and_ours(rng):
    x = normal(rng, 64, 512)
    expected = rk.rmsnorm(x + 1)
    streams = sgl_kernel.create_greenctx_stream_by_value(16, 32)
    assert streams[0].cuda_stream != streams[1].cuda_stream
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            assert rk.rmsnorm(x + 1).equal(expected)


@over_forms
def test_direct_transfers_take_indices_on_the_host(rng, form):
    """Out to pages of two tokens with the layers between, back in, and to other rows."""
    caches, paged = (
        pools(rng, form, LAYERS, ROWS, on_host=False),
        pools(rng, form, 4, LAYERS, 2, on_host=True),
    )
    layers, src, dst = (
        [x for cache in caches for x in cache],
        torch.tensor([6, 7]),
        torch.tensor([2, 3]),
    )
    kvcacheio.transfer_kv_all_layer_direct_lf_pf(layers, paged, src, dst, 2)
    back, moved = (pools(rng, form, ROWS, on_host=False) for _ in range(2))
    kvcacheio.transfer_kv_per_layer_direct_pf_lf(paged, back, dst, src, 2, 2)
    kvcacheio.transfer_kv_direct(back, moved, src, src - 6, 2)
    for cache, pages, rows in zip(caches, paged, moved, strict=True):
        assert torch.equal(rows[:2], cache[2, 6:8])
        assert torch.equal(pages[1], cache[:, 6:8].cpu())


def by_token(pool):
    """Of `[pages, heads, page_size, layers, head_dim]`: `[tokens, layers, heads, head_dim]`."""
    return pool.permute(0, 2, 3, 1, 4).flatten(0, 1)


def pools_by_head(rng):
    return [x.view(2, 2, ROWS // 2, LAYERS, 8) for x in pools(rng, "", ROWS, LAYERS, on_host=True)]


def test_one_layer_from_pages_of_heads(rng):
    src, dst = pools_by_head(rng), pools(rng, "", ROWS, on_host=False)
    expected = [after_transfer(by_token(s)[:, 1], d) for s, d in zip(src, dst, strict=True)]
    sizes = ITEM_SIZE, LAYERS * ITEM_SIZE, ROWS // 2, 2
    transfer("transfer_kv_per_layer_ph_lf", src, dst, 1, *sizes)
    assert all(got.cpu().equal(wanted) for got, wanted in zip(dst, expected, strict=True))


@pytest.mark.gpu
def test_all_layers_to_pages_of_heads(rng):
    src, dst = pools(rng, "", LAYERS, ROWS, on_host=False), pools_by_head(rng)
    pairs = zip(src, dst, strict=True)
    expected = [after_transfer(s.transpose(0, 1), by_token(d)) for s, d in pairs]
    sizes = ITEM_SIZE, LAYERS * ITEM_SIZE, LAYERS, ROWS // 2, 2
    transfer("transfer_kv_all_layer_lf_ph", addresses(src), dst, *sizes)
    assert all(by_token(got).equal(wanted) for got, wanted in zip(dst, expected, strict=True))


def test_runs_of_embeddings(rng):
    src, dst = normal(rng, 6, 8).cpu(), normal(rng, 5, 8)
    expected = torch.cat([src[5:], dst[1:3].cpu(), src[1:3]])
    kvcacheio.transfer_embedding_ranges_direct(src, dst, [1, 5], [3, 0], [2, 1])
    with pytest.raises(ValueError, match="a run has 2 rows from 5 to 0"):
        kvcacheio.transfer_embedding_ranges_direct(src, dst, [0, 5], [2, 0], [1, 2])
    assert dst.cpu().equal(expected)
