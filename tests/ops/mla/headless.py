import rtkernels as rk


def without_heads(cache):
    """A `Batch`'s cache of one KV head, as latent attention and the indexer take it."""
    if not isinstance(cache, rk.Quantized):
        return cache[..., 0, :]
    scales = cache.scales[..., 0, :] if cache.scales.ndim > 1 else cache.scales
    block = cache.format.block
    format = rk.Format(cache.format.element, (*block[:-2], block[-1]) if block[2:] else block)
    return rk.Quantized(cache.values[..., 0, :], scales, format)
