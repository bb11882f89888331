"""The token counts at which callers tune."""

# Between these, FlashInfer's counts go up by a step and do not double.
EVEN_STEPS = (*range(512, 2049, 256), *range(2560, 4097, 512))


def get_hybrid_num_tokens_buckets(max_num_tokens: int) -> tuple[int, ...]:
    """In rising order, from 1 to `max_num_tokens` itself."""
    counts = {*EVEN_STEPS, *(1 << bit for bit in range(max_num_tokens.bit_length()))}
    return *sorted(count for count in counts if count < max_num_tokens), max_num_tokens
