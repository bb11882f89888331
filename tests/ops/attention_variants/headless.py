import rtkernels as rk


def without_heads(cache):
    """A `Batch`'s cache of one KV head, as latent attention and the indexer take it."""
    if not isinstance(cache, rk.Quantized):
        return cache[..., 0, :]
    scales = cache.scales[..., 0, :] if cache.scales.ndim > 1 else cache.scales
    format = rk.Format(cache.format.element, cache.format.block[-3:])
    return rk.Quantized(cache.values[..., 0, :], scales, format)
