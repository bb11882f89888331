import gc
import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.support import ON_GPU, device, fetch, huge, xp

LAYERS = 3
LAYOUTS = [None, "layer_first", "page_first"]
transfer_kv = rk.serving.transfer_kv


def pinned(values):
    array = rk.serving.pinned_empty(values.shape, values.dtype)
    array[...] = values
    return array


def read(pool):
    if ON_GPU:
        xp.cuda.Device().synchronize()
    return pool.copy() if isinstance(pool, np.ndarray) else fetch(pool)


def random_pool(rng, pages, page_shape, layout=None, dtype="uint16"):
    leading = {None: (pages,), "layer_first": (LAYERS, pages), "page_first": (pages, LAYERS)}
    return rng.integers(0, 250, (*leading[layout], *page_shape)).astype(dtype)


def by_layer(pool, layout):
    """A view as `[layers, pages, ...]`, in which a pool without layers stands for each."""
    if layout is None:
        return [pool] * LAYERS
    return pool if layout == "layer_first" else pool.swapaxes(0, 1)


@pytest.mark.parametrize(
    ("place_src", "place_dst"), list(itertools.product([device, pinned], repeat=2))
)
def test_keys_and_values_move_between_any_pools(rng, place_src, place_dst):
    src = [random_pool(rng, 9, (16, 2, dim), dtype="bfloat16") for dim in (192, 128)]
    dst = [random_pool(rng, 7, (16, 2, dim), dtype="bfloat16") for dim in (192, 128)]
    src_pages, dst_pages = [8, 0, -1, 3, 3, 9, 1], [2, 6, 1, 0, 4, 3, 7]
    pools = tuple(map(place_dst, dst))
    pages = device(src_pages, "int32"), device(dst_pages, "int64")
    results = transfer_kv(list(map(place_src, src)), pools, *pages)
    for result, pool, source, expected in zip(results, pools, src, dst, strict=True):
        expected[[2, 6, 0, 4]] = source[[8, 0, 3, 3]]
        assert result is pool
        np.testing.assert_array_equal(read(pool), expected)


@pytest.mark.parametrize(
    "layer", [None, 1, np.array(2), np.array([LAYERS]), np.array(-1)], ids=repr
)
@pytest.mark.parametrize(
    ("src_layout", "dst_layout"), list(itertools.product(LAYOUTS, repeat=2))[1:]
)
def test_layouts_and_layers(rng, src_layout, dst_layout, layer):
    src, dst = random_pool(rng, 5, (4, 576), src_layout), random_pool(rng, 6, (4, 576), dst_layout)
    arguments = pinned(src), device(dst), device([4, 1]), device([0, 5])
    options = dict(src_layout=src_layout, dst_layout=dst_layout, max_blocks=1)
    if layer is None and None in (src_layout, dst_layout):
        with pytest.raises(ValueError, match="equally many, or a layer"):
            transfer_kv(*arguments, **options)
        return
    given = device(layer) if isinstance(layer, np.ndarray) else layer
    result = transfer_kv(*arguments, layer=given, **options)
    for copied in range(LAYERS):
        if layer is None or layer == copied:
            by_layer(dst, dst_layout)[copied][[0, 5]] = by_layer(src, src_layout)[copied][[4, 1]]
    np.testing.assert_array_equal(fetch(result), dst)


@pytest.mark.parametrize("width", [0, 1, 777])
def test_odd_pages_in_a_padded_pool(rng, width):
    src, dst = (random_pool(rng, 4, (width + 3,), dtype="uint8") for _ in range(2))
    pool = pinned(dst)
    transfer_kv(device(src)[:, 1 : width + 1], pool[:, 2 : width + 2], device([3]), device([1]))
    dst[1, 2 : width + 2] = src[3, 1 : width + 1]
    np.testing.assert_array_equal(read(pool), dst)


def test_pages_move_within_a_pool_and_past_32_bit_offsets(rng):
    page = random_pool(rng, 1, (32, 512))[0]
    with huge((300_001, 32, 512), "uint16") as pool:
        pool[5] = device(page)
        transfer_kv(pool, pool, device([5]), device([300_000]))
        transfer_kv(pool, pool, device([300_000]), device([1]))
        np.testing.assert_array_equal(fetch(pool[1]), page)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(dst=np.zeros((4, 9), "uint16")), ValueError, r"dst has pages of shape \[9\]"),
        (dict(dst=np.zeros((4, 8), "float16")), TypeError, "dst has dtype float16"),
        (dict(dst=[]), ValueError, "dst has 0 pools"),
        (dict(dst=np.zeros((), "uint16")), ValueError, "needs an axis of pages"),
        (dict(dst=np.zeros((4, 16), "uint16")[:, ::2]), ValueError, "page must be contiguous"),
        (dict(dst_pages=np.zeros(3, "int32")), ValueError, "dst_pages has shape"),
        (dict(layer=0), ValueError, "both None"),
        (dict(src_layout="NHD"), ValueError, "src_layout is 'NHD'"),
        (dict(src_layout="page_first", dst_layout="page_first", layer=8), ValueError, "layer is 8"),
        (dict(max_blocks=0), ValueError, "max_blocks is 0"),
    ],
)
def test_wrong_arguments(change, error, message):
    pool, pages = np.zeros((4, 8), "uint16"), device([0, 1])
    arguments = dict(src=pinned(pool), dst=device(pool), src_pages=pages, dst_pages=pages)
    if "dst_pages" in change:
        change = dict(dst_pages=device(change["dst_pages"]))
    with pytest.raises(error, match=message):
        transfer_kv(**arguments | change)


@pytest.mark.gpu
def test_memory_that_is_not_pinned_is_refused_even_on_a_warm_call(rng):
    src, pages = random_pool(rng, 4, (64,)), device([0])
    dst = transfer_kv(pinned(src), device(src), pages, pages)
    with pytest.raises(ValueError, match="src is in host memory that is not pinned"):
        transfer_kv(src, dst, pages, pages)


@pytest.mark.gpu
def test_a_captured_transfer_follows_its_indices(rng):
    src = random_pool(rng, 4, (64,))
    host_pool, pool, pages, first = pinned(src), device(src[:1]), device([1]), device([0])
    with xp.cuda.Stream() as stream:
        stream.begin_capture()
        transfer_kv(host_pool, pool, pages, first)
        graph = stream.end_capture()
        pages.fill(3)
        graph.launch(stream)
    np.testing.assert_array_equal(read(pool)[0], src[3])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [0, 3, 20_000])
def test_layers_given_by_address(rng, count):
    """The destination's rows have two columns to spare, and no index names its outer ones."""
    src, dst = (random_pool(rng, count + 2, (width,), "layer_first") for width in (12, 14))
    src_layers, dst_layers = list(map(device, src)), list(map(pinned, dst))
    pages = 1 + np.array([rng.permutation(count) for _ in range(2)], "int64")
    pages[0, ::7], pages[1, 1::7] = -1, -(2**63)
    rk.serving.transfer_kv_by_address(
        device([layer.data.ptr for layer in src_layers], "uint64"),
        device([layer.ctypes.data for layer in dst_layers], "int64"),
        device(pages[0], "int32"),
        device(pages[1]),
        page_bytes=24,
        dst_stride=28,
    )
    src_pages, dst_pages = pages[:, (pages > 0).all(0)]
    dst[:, dst_pages, :12] = src[:, src_pages]
    np.testing.assert_array_equal([read(layer) for layer in dst_layers], dst)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: dict(src_addresses=device([0], "int32")), TypeError, "src_addresses has dtype"),
        (lambda: dict(dst_addresses=device([[0]])), ValueError, "dst_addresses has shape"),
        (lambda: dict(src_pages=device([0.0])), TypeError, "src_pages has dtype"),
        (lambda: dict(dst_pages=device([0, 1])), ValueError, "dst_pages has shape"),
        (lambda: dict(page_bytes=0), ValueError, "page_bytes is 0"),
        (lambda: dict(dst_stride=8), ValueError, "dst_stride is 8"),
    ],
)
def test_wrong_arguments_by_address(change, error, message):
    arrays = dict.fromkeys(
        ["src_addresses", "dst_addresses", "src_pages", "dst_pages"], device([-1])
    )
    with pytest.raises(error, match=message):
        rk.serving.transfer_kv_by_address(**dict(arrays, page_bytes=16) | change())


@pytest.mark.gpu
def test_pinned_memory_is_freed_with_its_last_view():
    from rtkernels.backends.cuda.libraries import driver

    view = rk.serving.pinned_empty((4, 1024), "float32")[2]
    address = view.ctypes.data
    gc.collect()
    assert not driver.cuMemHostGetDevicePointer(address, 0)[0]
    del view
    assert driver.cuMemHostGetDevicePointer(address, 0)[0]


def test_pinned_arrays_of_any_shape_and_dtype():
    for shape, dtype in [((), "int64"), ((0, 3), "float16"), ((2, 3), "float8_e4m3fn")]:
        array = rk.serving.pinned_empty(shape, dtype)
        assert (array.shape, array.dtype, array.flags.writeable) == (shape, dtype, True)
    for shape in [-1, (2**40, 2**40)]:
        with pytest.raises(ValueError, match="shape is"):
            rk.serving.pinned_empty(shape, "uint8")


@pytest.mark.parametrize(
    ("count", "dtype"), [(0, "int32"), (72, "int32"), (1000, "int32"), (3, "uint8")]
)
def test_upload_small_reads_its_values_during_the_call(rng, count, dtype):
    values = np.empty(count, dtype)
    outs, expected = xp.zeros((3, count + 1), dtype), np.zeros((3, count + 1), dtype)
    for out, row in zip(outs, expected, strict=True):
        row[:count] = values[:] = rng.integers(1, 200, count)
        rk.serving.upload_small(values, out[:count])
    np.testing.assert_array_equal(fetch(outs), expected)


def test_upload_small_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match="values has 4004 bytes; the limit is 4000"):
        rk.serving.upload_small(np.zeros(1001, "int32"), xp.zeros(1001, "int32"))
    with pytest.raises(TypeError, match="values has dtype int64"):
        rk.serving.upload_small(np.zeros(3, "int64"), xp.zeros(3, "int32"))
    with pytest.raises(ValueError, match="must be dense"):
        rk.serving.upload_small(np.zeros(6, "int32")[::2], xp.zeros(3, "int32"))
