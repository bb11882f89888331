"""The ways in which Hugging Face configs stretch rotary embedding for long contexts."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rtkernels.runtime.spec import one_of

MAX_ROTARY_DIM = 2**20

_OLD_TYPE_NAMES = {"mrope": "default", "su": "longrope", "xdrope": "dynamic"}
_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor"),
    *("max_position_embeddings", "original_max_position_embeddings"),
    *("alpha", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
    # These change neither the frequencies nor the magnitude.
    *("mrope_section", "xdrope_section", "mrope_interleaved", "interleaved"),
    *("llama_4_scaling_beta", "finetuned"),
}
# Some engines multiply by these and transformers does not, so only 1 has a sure meaning.
_DISPUTED_FACTORS = ("attn_factor", "extrapolation_factor")


def frequencies(
    rotary_dim: int, theta: float, scaling: Mapping[str, Any] | None, seq_len: int
) -> np.ndarray:
    if not isinstance(rotary_dim, numbers.Integral):
        raise TypeError(f"rotary_dim is {rotary_dim!r}; expected an int")
    if rotary_dim % 2 or not 0 < rotary_dim <= MAX_ROTARY_DIM:
        raise ValueError(
            f"rotary_dim is {rotary_dim}; expected an even number from 2 to {MAX_ROTARY_DIM}"
        )
    config = _Scaling(scaling)
    plain = _Plain(rotary_dim // 2, _number(theta, "theta", above=1))
    if config.number("rope_theta", plain.theta) != plain.theta:
        raise ValueError(
            f"theta is {theta}, but scaling['rope_theta'] is {config.entries['rope_theta']}"
        )
    stretch = _STRETCHES[config.kind](config, plain, _number(seq_len, "seq_len", above=-1))
    return plain.frequencies / stretch


def magnitude(scaling: Mapping[str, Any] | None, seq_len: int) -> float:
    config, length = _Scaling(scaling), _number(seq_len, "seq_len", above=-1)
    if config.kind != "default" and (config.has("short_mscale") or config.has("long_mscale")):
        return config.number("long_mscale" if length > config.original_length else "short_mscale")
    if config.kind not in ("yarn", "longrope"):
        return 1.0
    if config.has("attention_factor"):
        return config.number("attention_factor")
    log_factor = max(math.log(config.factor), 0.0)
    if config.kind == "longrope":
        return math.sqrt(1 + log_factor / math.log(config.original_length))
    if config.has("mscale") and config.has("mscale_all_dim"):
        rotated, everywhere = config.number("mscale"), config.number("mscale_all_dim")
        return (1 + 0.1 * rotated * log_factor) / (1 + 0.1 * everywhere * log_factor)
    return 1 + 0.1 * log_factor


def _number(value: Any, name: str, above: float = 0) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not above < float(value) < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number above {above}")
    return float(value)


class _Plain(NamedTuple):
    """Rotary embedding before any scaling."""

    pairs: int
    theta: float

    @property
    def frequencies(self) -> np.ndarray:
        return self.theta ** (-np.arange(self.pairs) / self.pairs)


class _Scaling:
    """Reads the `scaling` argument, with errors that name the key."""

    def __init__(self, entries: Mapping[str, Any] | None) -> None:
        if not (entries is None or isinstance(entries, Mapping)):
            raise TypeError(f"scaling is {entries!r}; expected a dict or None")
        self.entries = entries or {"rope_type": "default"}
        self._check_keys()
        name = self.entries.get("rope_type") or self.entries.get("type")
        if name not in (names := [*_STRETCHES, *_OLD_TYPE_NAMES]):
            expected = one_of(map(repr, names))
            raise ValueError(f"scaling['rope_type'] is {name!r}; expected {expected}")
        is_early_phi3 = name == "yarn" and "long_factor" in self.entries
        self.kind = "longrope" if is_early_phi3 else _OLD_TYPE_NAMES.get(name, name)

    def _check_keys(self) -> None:
        for key, value in self.entries.items():
            if isinstance(value, Mapping):
                raise ValueError(
                    f"scaling[{key!r}] is a dict; expected the parameters of one type of layer"
                )
            if key in _DISPUTED_FACTORS:
                if value not in (None, 1):
                    raise ValueError(
                        f"scaling[{key!r}] is {value}, which some libraries apply and others"
                        " ignore; expected 1, with any magnitude as 'attention_factor'"
                    )
            elif key not in _KEYS:
                raise ValueError(
                    f"scaling has the unknown key {key!r}; expected {one_of(sorted(_KEYS))}"
                )

    def has(self, key: str) -> bool:
        """Configs say "not set" with None and with 0."""
        return bool(self.entries.get(key))

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        if default is not None and not self.has(key):
            return default
        return _number(self.required(key), f"scaling[{key!r}]", above)

    def required(self, key: str) -> Any:
        if self.entries.get(key) is None:
            raise ValueError(f"scaling has no {key!r}, which rope_type {self.kind!r} needs")
        return self.entries[key]

    @property
    def original_length(self) -> float:
        if self.has("max_position_embeddings") and not self.has("original_max_position_embeddings"):
            return self.number("max_position_embeddings", above=1)
        return self.number("original_max_position_embeddings", above=1)

    @property
    def factor(self) -> float:
        if self.has("factor"):
            return self.number("factor")
        return self.number("max_position_embeddings") / self.original_length


# Each of these gives the factor by which a scaling divides the plain frequencies.


def _dynamic(config: _Scaling, plain: _Plain, seq_len: float) -> np.ndarray:
    if config.has("alpha"):  # Hunyuan's: the same stretch at every length
        return config.number("alpha") ** np.linspace(0, 1, plain.pairs)
    overrun = max(seq_len / config.number("max_position_embeddings") - 1, 0)
    return (1 + config.number("factor") * overrun) ** np.linspace(0, 1, plain.pairs)


def _blend(factor: float, stretched_share: np.ndarray) -> np.ndarray:
    share = np.clip(stretched_share, 0, 1)
    return 1 / (share / factor + 1 - share)


def _llama3(config: _Scaling, plain: _Plain, seq_len: float) -> np.ndarray:
    turns = plain.frequencies * config.original_length / math.tau
    low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
    share = (high - turns) / (high - low) if high > low else (turns < low).astype(float)
    return _blend(config.number("factor"), share)


def _yarn(config: _Scaling, plain: _Plain, seq_len: float) -> np.ndarray:
    def pair_that_makes(turns: float) -> float:
        return plain.pairs * math.log(config.original_length / (math.tau * turns), plain.theta)

    first = pair_that_makes(config.number("beta_fast", 32))
    last = pair_that_makes(config.number("beta_slow", 1))
    if config.entries.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * plain.pairs - 1)
    return _blend(config.factor, (np.arange(plain.pairs) - first) / (last - first or 0.001))


def _longrope(config: _Scaling, plain: _Plain, seq_len: float) -> np.ndarray:
    key = "long_factor" if seq_len > config.original_length else "short_factor"
    factors = config.required(key)
    if np.shape(factors) != (plain.pairs,):
        raise ValueError(
            f"scaling[{key!r}] has shape {list(np.shape(factors))}; expected [{plain.pairs}]"
        )
    return np.array([_number(factor, f"an entry of scaling[{key!r}]") for factor in factors])


def _proportional(config: _Scaling, plain: _Plain, seq_len: float) -> np.ndarray:
    turning = int(config.number("partial_rotary_factor", 1.0) * plain.pairs)
    return np.where(np.arange(plain.pairs) < turning, config.number("factor", 1.0), math.inf)


_STRETCHES: dict[Any, Callable[[_Scaling, _Plain, float], np.ndarray | float]] = {
    "default": lambda config, plain, seq_len: 1.0,
    "linear": lambda config, plain, seq_len: config.number("factor"),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
