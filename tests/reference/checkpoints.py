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


def _words(bits):
    """Zeros and ones along the last axis, the lowest first, as int32."""
    bits = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(bits, -1, bitorder="little")).view(np.int32)


def _bits(codes, first, count):
    fields = codes[..., None] >> np.arange(first, first + count) & 1
    return fields.reshape(*codes.shape[:-1], -1).astype(np.uint8)


def pack(codes, bits, packing="dense"):
    """Unsigned codes along the last axis, in one of the packings of ops/linear/checkpoints.py."""
    if packing == "dense":
        return _words(_bits(codes, 0, bits))
    size = 32 if packing == "planes" else 32 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % size)]).reshape(len(codes), -1, size)
    widths = [w for w in (8, 4, 2, 1) if bits & w] if packing == "planes" else [bits]
    planes = [_bits(codes, sum(widths[:i]), width) for i, width in enumerate(widths)]
    return _words(np.concatenate(planes, -1)).reshape(len(codes), -1)


def random_gptq(rng, features, g_idx, groups=None, bits=4, source="gptq_v2"):
    """Arguments for `import_weight`, and the weight that they stand for."""
    grid = groups or g_idx.max() + 1, features
    codes, zeros = (
        rng.integers(2**bits, size=(features, len(g_idx))),
        rng.integers(2**bits, size=grid),
    )
    zeros[0, [0, 2, 3]] = 0
    scales = (rng.uniform(1, 3, grid) / 2**bits / np.sqrt(len(g_idx))).astype(np.float16)
    packing = "planes" if source == "gptq_p" or bits in (5, 6, 7) else "dense"
    words = pack(zeros, bits, packing)
    if source == "gptq" and 32 % bits:
        words = pack((zeros - 1) % 2**bits, bits, packing)
    elif source == "gptq":
        words = words - pack(np.ones_like(zeros), bits)
    tensors = dict(qweight=pack(codes, bits, packing).T, scales=scales, zeros=words)
    return tensors, (codes - zeros[g_idx].T) * scales[g_idx].T.astype(np.float64)
