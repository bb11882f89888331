"""GGUF's blocks, against the gguf package's reading of them."""

import gguf
import numpy as np
import pytest
import torch

from rtkernels.compat import sgl_kernel
from rtkernels.compat.sgl_kernel.quantization import TYPE_NAMES
from tests.compat.support import assert_close, host, ints, normal, tensor

FEATURES, COLUMNS = 16, 256
Q4_K = gguf.GGMLQuantizationType.Q4_K


def random_blocks(rng, kind, *stack):
    """Bytes and their values. Odd bytes are small, and so is every float16 that they end."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(256, size=(*stack, FEATURES, COLUMNS // size * block_bytes), dtype=np.uint8)
    data[..., 1::2] = data[..., 1::2] % 4 + 20
    return tensor(data), gguf.dequantize(data, kind).astype(float)


def assert_product(y, x, values):
    error = np.abs(host(y) - np.einsum("...k,...nk->...n", x, values))
    assert (error <= 2**-9 * np.einsum("...k,...nk->...n", np.abs(x), np.abs(values))).all()


def test_types_have_ggufs_numbers():
    assert all(gguf.GGMLQuantizationType(i).name == name for i, name in TYPE_NAMES.items())


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.Q8_0, Q4_K])
def test_products_and_values(rng, kind):
    (blocks, values), x = random_blocks(rng, kind), normal(rng, 3, COLUMNS, dtype=torch.float16)
    for product in sgl_kernel.ggml_mul_mat_a8, sgl_kernel.ggml_mul_mat_vec_a8:
        assert_product(product(blocks, x, int(kind), FEATURES), host(x), values)
    found = sgl_kernel.ggml_dequantize(blocks, int(kind), COLUMNS, FEATURES, torch.float32)
    assert_close(found, values.reshape(COLUMNS, FEATURES), rtol=1e-5)


def test_experts_by_choice_and_by_block(rng):
    (blocks, values), x = random_blocks(rng, Q4_K, 3), normal(rng, 3, COLUMNS, dtype=torch.float16)
    ids = np.array([2, 0, 2, -1, 0, 1])
    inputs = host(x).repeat(2, 0) * (ids >= 0)[:, None]
    y = sgl_kernel.ggml_moe_a8_vec(x, blocks, ints(ids), 2, int(Q4_K), FEATURES, 3)
    assert_product(y, inputs, values[ids])
    assert sgl_kernel.ggml_moe_get_block_size(int(Q4_K)) == 4
    stale = [3, 0, 1]  # past the padded end
    lists = ints([1, 4, 6, 6, 5, 6, 6, 6, 0, 2, 6, 6, *stale]), ints([0, 1, 2, 1]), ints([12])
    y = sgl_kernel.ggml_moe_a8(x, blocks, *lists, int(Q4_K), FEATURES, 2, 3)
    assert_product(y, inputs, values[ids])


@pytest.mark.parametrize(
    ("kind", "features", "message"),
    [(20, FEATURES, "types other than"), (8, FEATURES, "blocks of 34"), (12, 8, "row is 8")],
)
def test_what_does_not_fit_is_refused(rng, kind, features, message):
    with pytest.raises(ValueError, match=message):
        sgl_kernel.ggml_mul_mat_a8(random_blocks(rng, Q4_K)[0], normal(rng, 1, 256), kind, features)
