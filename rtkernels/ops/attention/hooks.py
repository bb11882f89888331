"""Users' own attention variants: a few lines of CUDA, compiled into the attention kernels."""

import dataclasses
import re
from typing import Any

from rtkernels.ops.common.ranges import MAX_INT32
from rtkernels.ops.common.views import elements_as_rows
from rtkernels.runtime import FLOATS, Array, Bundle, DType, Spec

MAX_ARGUMENTS = 8
MAX_AXES = 4  # as in hook_array.cuh
ARRAY_DTYPES = (*FLOATS, DType.bool, DType.int8, DType.uint8, DType.int32, DType.int64)
COORDINATES = ("request", "head", "token", "query", "key")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")

_HEADER = """
#include "attention/hook_array.cuh"

constexpr bool HAS_HOOKS = true;

struct HookArguments {{
  bool unused;
  {fields}
  __device__ float apply(float score, {coordinates}) const;
}};

// Never defined: a hook whose end can be reached does not link, with any compiler's warnings.
extern "C" __device__ float score_hook_can_end_without_a_return();
extern "C" __device__ bool mask_hook_can_end_without_a_return();
#ifdef __CUDACC_RTC__
#pragma nv_diag_error 117  // a return without a value
#pragma nv_diag_suppress 111  // the call that follows a last return
#endif

#include "score_hook"
#include "mask_hook"

__device__ float HookArguments::apply(float score, {coordinates}) const {{
  // The hook comes first: outside any branch, a tile's reads are shared and in flight together.
  if (!mask_hook(*this, score, {names}) || score == -infinity()) return -infinity();
  return score_hook(*this, score, {names});
}}
"""


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Hook(Bundle):
    """CUDA for the `score_hook` or `mask_hook` of `attention` and `paged_attention`.

    `source` is the body of a function that returns a float (the new score) or a bool (True
    attends). It is compiled as given, once for each text, so it must come from someone trusted.
    It sees the float `score` and the ints `request`, `head` (of q), `token`, `query` (its position)
    and `key`. The last two count left padding. `token` counts along q's token axis, so it is 0 in a
    paged decode, whose q has none. A hook also runs on keys that are then masked, some past the
    last. A score of `-INFINITY` hides its key.

    Args:
        source: The function's body. Every path through it must end in a `return`.
        arguments: Up to 8 numbers and arrays of up to 4 axes, which the source sees by name. A
            number keeps its type: `float`, `bool`, or `int` (`int64_t` if it needs that).
            `table(i, j)` reads an array, with each index clamped into range, and `table.size(axis)`
            gives a size. Values and sizes may change from call to call without a new compilation.

    Example:
        >>> hook = rk.Hook("return group(query) == group(key);", group=xp.asarray([0, 0, 1]))
        >>> q = k = xp.ones((3, 1, 64), "float16")
        >>> v = xp.asarray([[[0.0] * 64], [[2.0] * 64], [[4.0] * 64]], "float16")
        >>> rk.attention(q, k, v, mask_hook=hook)[:, 0, 0]
        array([1., 1., 4.], dtype=float16)
    """

    source: str
    names: tuple[str, ...]
    values: tuple[Any, ...]

    _static = ("source", "names")

    def __init__(self, source: str, /, **arguments: Array | float) -> None:
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "names", tuple(arguments))
        object.__setattr__(self, "values", tuple(arguments.values()))
        self.__post_init__()


def check_hook(hook: Hook | None, role: str) -> None:
    if hook is None:
        return
    if not isinstance(hook.source, str):
        raise TypeError(f"{role}'s source is {hook.source!r}; expected a string of CUDA")
    if len(hook.names) > MAX_ARGUMENTS:
        raise ValueError(f"{role} has {len(hook.names)} arguments; the limit is {MAX_ARGUMENTS}")
    for name, value in zip(hook.names, hook.values, strict=True):
        if not _NAME.fullmatch(name) or name in ("score", *COORDINATES):
            raise ValueError(
                f"{role} has an argument {name!r}; expected a C name other than score,"
                f" {', '.join(COORDINATES)}"
            )
        if not isinstance(value, Spec):
            if not hasattr(value, "__float__"):
                raise TypeError(f"{role}'s {name} is {value!r}; expected an array or a number")
        elif value.require(ARRAY_DTYPES).ndim > MAX_AXES or value.size == 0:
            raise ValueError(
                f"{role}'s {name} is {value}; expected at most {MAX_AXES} axes, none empty"
            )
    if not re.search(r"\breturn\b", hook.source):
        raise ValueError(f"{role}'s source has no return; expected the body of a function")


def _fields(hook: Hook | None, role: str) -> list[tuple[str, str, Any]]:
    """Each argument's field in `HookArguments`, its name in the source, and its value."""
    arguments = zip(hook.names, hook.values, strict=True) if hook else ()
    return [(f"{role}_{name}", name, value) for name, value in arguments]


def _field_type(value: Any) -> str:
    if isinstance(value, Spec):
        return f"HookArray<{value.dtype.cuda_name}, {value.ndim}>"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -MAX_INT32 - 1 <= value <= MAX_INT32 else "int64_t"
    return "float"


def headers(score_hook: Hook | None, mask_hook: Hook | None) -> dict[str, str]:
    """The header that takes the place of attention/hooks.cuh, and the two it includes."""
    if score_hook is None and mask_hook is None:
        return {}
    coordinates = ", ".join(f"int {name}" for name in COORDINATES)

    def function(hook: Hook | None, role: str, result: str, default: str) -> str:
        names = "".join(f"auto& {name} = _all.{field}; " for field, name, _ in _fields(hook, role))
        head = f"__device__ {result} {role}(const HookArguments& _all, float score, {coordinates})"
        body = f"{names}{hook.source if hook else default}"
        return f"{head} {{ {body}\n  return {role}_can_end_without_a_return();\n}}"

    fields = _fields(score_hook, "score_hook") + _fields(mask_hook, "mask_hook")
    declarations = "".join(f"{_field_type(value)} {field};" for field, _, value in fields)
    return {
        "attention/hooks.cuh": _HEADER.format(
            fields=declarations, coordinates=coordinates, names=", ".join(COORDINATES)
        ),
        "score_hook": function(score_hook, "score_hook", "float", "return score;"),
        "mask_hook": function(mask_hook, "mask_hook", "bool", "return true;"),
    }


def params(score_hook: Hook | None, mask_hook: Hook | None) -> dict[str, object]:
    """The fields of `HookArguments`."""
    fields = _fields(score_hook, "score_hook") + _fields(mask_hook, "mask_hook")
    return {"unused": False, **{field: _field_value(value) for field, _, value in fields}}


def _field_value(value: Any) -> object:
    if not isinstance(value, Spec):
        return value
    return dict(
        elements=elements_as_rows(value), sizes=value.shape + (1,) * (MAX_AXES - value.ndim)
    )
