"""The frequencies and magnitude of `rope`, from the parameters in a Hugging Face config.

The arithmetic is imported on first use, since NumPy would double the package's import time.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


def rope_frequencies(
    rotary_dim: int,
    *,
    theta: float,
    scaling: Mapping[str, Any] | None = None,
    seq_len: int = 0,
) -> "np.ndarray":
    """`inv_freq` for `rope`: `theta ** (-2 i / rotary_dim)`, stretched for long contexts.

    Args:
        rotary_dim: How many channels of a head are rotated; even.
        theta: The base, `rope_theta` in a config.
        scaling: A config's `rope_scaling` or `rope_parameters`. Its `rope_type` (or `type`) is
            "default", "linear", "dynamic", "llama3", "yarn", "longrope" or "proportional", or one
            of the older names "mrope", "su" and "xdrope". Add `max_position_embeddings` and
            `original_max_position_embeddings` to it where the config keeps them outside. An error
            names any key that is missing or unknown.
        seq_len: The length of the sequences, which "dynamic" and "longrope" depend on. By default
            they are taken to fit the context that the model was trained on.

    Returns:
        A float64 NumPy array of `[rotary_dim / 2]`, in radians per position.

    Example:
        >>> rk.rope_frequencies(4, theta=100.0, scaling={"rope_type": "linear", "factor": 2.0})
        array([0.5 , 0.05])
    """
    from rtkernels.ops.rope import scaling as rope_scaling

    return rope_scaling.frequencies(rotary_dim, theta, scaling, seq_len)


def rope_magnitude(scaling: Mapping[str, Any] | None, *, seq_len: int = 0) -> float:
    """`magnitude` for `rope`: the attention factor of "yarn" and "longrope", and 1 for the rest.

    Args:
        scaling: As for `rope_frequencies`.
        seq_len: Likewise. It chooses between Phi-MoE's `short_mscale` and `long_mscale`, which
            take the place of that factor.

    Example:
        >>> round(rk.rope_magnitude({"rope_type": "yarn", "factor": 4.0}), 4)
        1.1386
    """
    from rtkernels.ops.rope import scaling as rope_scaling

    return rope_scaling.magnitude(scaling, seq_len)
