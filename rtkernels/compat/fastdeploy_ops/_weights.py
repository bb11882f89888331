"""Weights and scales in our layouts, converted at their first use and kept."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._kernels import blocks_for, launch

_entries: dict[Hashable, tuple[Hashable, Any]] = {}


def distrust_all() -> None:
    _entries.clear()


def kept(make: Callable[..., Any]) -> Callable[..., Any]:
    """Remember the result while the first argument lives, and no tensor is replaced or updated."""

    @functools.wraps(make)
    def look_up(weight: Tensor, *others: Any) -> Any:
        key, state = (make, id(weight)), tuple(map(_state_of, (weight, *others)))
        if key not in _entries:
            weakref.finalize(weight, _entries.pop, key, None)
        if key not in _entries or _entries[key][0] != state:
            with paddle.no_grad():
                _entries[key] = state, make(weight, *others)
        return _entries[key][1]

    return look_up


def _state_of(x: Any) -> Hashable:
    return (x.data_ptr(), x.inplace_version, *x.shape) if isinstance(x, Tensor) else x


@kept
def in_float32(x: Tensor, numerator: float = 0.0) -> Tensor:
    """The elements as a vector to read, or with a `numerator` that over each."""
    x = x.flatten()
    out = x.new_empty(x.shape, dtype="float32")
    launch("copy_reals", locals(), blocks_for(len(x)))
    return out


class _Shuffle(NamedTuple):
    """How the codes of a matrix are stored, in tiles."""

    code_bits: int
    order: str  # what the bits of an index in a tile are, from the lowest: of a feature or a column
    tiles_follow_columns: bool
    is_offset: bool = True  # by half the range, in place of a sign

    def undo(self, stored: Tensor, features: int, columns: int, result_bits: int) -> Tensor:
        """`[experts, features, bytes]` of signed codes."""
        bits = self.order.split()
        places = {a: [bits.index(bit) for bit in sorted(bits) if bit[0] == a] for a in "nk"}
        tile_features, tile_columns = (2 ** len(places[axis]) for axis in "nk")
        if features % tile_features or columns % tile_columns:
            raise ValueError(
                f"a weight has {features} features of {columns} inputs; its layout needs multiples"
                f" of {tile_features} and {tile_columns}"
            )
        feature_bits, column_bits = (sum(p << 4 * i for i, p in enumerate(places[a])) for a in "nk")
        feature_step = columns // tile_columns if self.tiles_follow_columns else 1
        column_step = 1 if self.tiles_follow_columns else features // tile_features
        experts, width, stored = len(stored), columns * result_bits // 8, stored.flatten(1)
        dtype = "int8" if result_bits == 8 else "uint8"
        codes = stored.new_empty([experts * features, width], dtype=dtype)
        launch("unshuffle_codes", locals() | self._asdict(), blocks_for(len(codes) * width))
        return codes.reshape([experts, features, width])


# Those of `paddle.nn.quant.weight_quantize` from sm_80 on, and Marlin's.
_BY_METHOD = dict(
    weight_only_int8=_Shuffle(8, "k3 k0 k1 k2 k4 k5 n0", tiles_follow_columns=True),
    weight_only_int4=_Shuffle(4, "k3 k4 k0 k1 k2 k5 n0 n1", tiles_follow_columns=True),
    w4a8=_Shuffle(4, "k4 k0 k1 k2 k3 k5 n0 n1", tiles_follow_columns=True, is_offset=False),
)
_MARLIN_CODES = _Shuffle(4, "k3 n3 k0 n4 n5 k1 k2 n0 n1 n2", tiles_follow_columns=False)
_MARLIN_ZEROS = _Shuffle(4, "n4 n5 n3 n0 n1 n2", tiles_follow_columns=False)
MARLIN_TILE_COLUMNS = 16
W4A8_FACTOR = 16.0  # its scales are for a code in the high half of a byte


@kept
def expert_weights(weight: Tensor, scales: Tensor | None, quant_method: str) -> Any:
    """`[experts, out_features, in_features]`. In 16 bits, FastDeploy has the transpose."""
    if (shuffle := _BY_METHOD.get(quant_method)) is None:
        return weight.transpose([0, 2, 1]).contiguous()
    if scales is None:
        raise ValueError(f"quant_method is {quant_method!r}, which needs the weights' scales")
    bits, features = shuffle.code_bits, scales.shape[-1]
    columns = weight.shape[1] * weight.shape[2] * 8 // bits // features
    format = rk.Format(f"int{bits}", (1, -1), scales.dtype)
    codes = shuffle.undo(weight, features, columns, bits)
    scales = scales.reshape([len(weight), features])
    factor = W4A8_FACTOR if quant_method == "w4a8" else None
    return rk.prepare_weight(rk.Quantized(codes, scales, format, global_scale=factor))


@kept
def wint2_weights(
    weight: Tensor, scales: Tensor, local_scales: Tensor, code_scales: Tensor, zeros: Tensor
) -> Any:
    more = dict(group_scales=local_scales, code_scales=code_scales, zeros=zeros)
    return rk.import_weight(weight, scales, source="wint2", bits=2, **more)


@kept
def marlin_weights(words: Tensor, scales: Tensor, zeros: Tensor | None) -> Any:
    experts, groups, features = scales.shape
    columns = words.shape[1] * MARLIN_TILE_COLUMNS
    codes = _MARLIN_CODES.undo(words, features, columns, 4)
    zeros = None if zeros is None else _MARLIN_ZEROS.undo(zeros, features, groups, 8)
    # Along the features, the scales are small matrices of runs, each transposed.
    rows, run = (8, 1) if groups > 1 else (4, 2)
    scales = scales.reshape([experts, groups, -1, rows, rows, run]).transpose([0, 2, 4, 3, 5, 1])
    scales = scales.contiguous().reshape([experts, features, groups])
    format = rk.Format("int4", (1, columns // groups), scales.dtype, zero_point=zeros is not None)
    return rk.prepare_weight(rk.Quantized(codes, scales, format, zeros=zeros))


@kept
def router(gate_weight: Tensor) -> Tensor:
    return gate_weight.T.contiguous()
