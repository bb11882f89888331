import numpy as np


def cos_sin_table(positions, inv_freq):
    angles = np.outer(positions, inv_freq)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


def section_table(cos_sins, sections, *, interleaved=False):
    """Each token's row of the table, put together from its row on each axis."""
    if not interleaved:
        parts = np.split(cos_sins, np.cumsum([*sections, *sections])[:-1], axis=-1)
        return np.concatenate([part[i % len(sections)] for i, part in enumerate(parts)], axis=-1)
    halves = cos_sins.reshape(*cos_sins.shape[:2], 2, -1).copy()
    for axis, pairs in enumerate(sections):
        turns = slice(axis, pairs * len(sections), len(sections))
        halves[0, ..., turns] = halves[axis, ..., turns]
    return halves[0].reshape(cos_sins.shape[1:])


def rope(x, cos_sin, *, magnitude=1.0, interleaved=False):
    """Rotates `[tokens, heads, head_dim]`, given each token's row of the table."""
    rotary_dim = cos_sin.shape[-1]
    pairs = np.arange(rotary_dim // 2)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + pairs.size)
    cos, sin = np.split(cos_sin[:, None], 2, axis=-1)
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin) * magnitude
    y = x.copy()
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y
