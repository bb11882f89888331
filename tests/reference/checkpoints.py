import numpy as np


def random_wint2(rng, shape):
    """The tensors of a WINT2 weight of `[..., features, columns]`, and what they stand for."""
    *stack, features, columns = shape
    groups, per_feature = columns // 64, (*stack, features)
    tensors = dict(
        qweight=rng.integers(256, size=(*stack, columns // 4, features), dtype="uint8"),
        scales=rng.uniform(-1e-3, 1e-3, per_feature).astype("float16"),
        group_scales=rng.integers(256, size=(*stack, (groups + 1) // 2, features), dtype="uint8"),
        code_scales=rng.uniform(100, 120, per_feature).astype("float32"),
        zeros=rng.uniform(0, 2000, per_feature).astype("float32"),
    )
    scales, slopes, offsets = (
        tensors[name][..., None].astype(np.float64) for name in ("scales", "code_scales", "zeros")
    )
    on_line = np.float32(tensors["qweight"].swapaxes(-1, -2) * slopes + offsets)
    bits = np.floor(on_line + np.float32(0.5)).astype(int)
    codes = (bits[..., None] >> np.array([9, 6, 3, 0]) & 63).reshape(shape) - 32
    nibbles = tensors["group_scales"].swapaxes(-1, -2)[..., None] >> np.array([4, 0]) & 15
    local_scales = nibbles.reshape(*per_feature, -1)[..., :groups]
    return tensors, codes * np.repeat(local_scales, 64, axis=-1) * scales
