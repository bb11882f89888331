"""Spells out the wgmma instructions that a kernel uses, for `common/ptx/wgmma.cuh`.

Each names all its registers, so no template can write it, and a header of every form would cost
more compile time than the kernel.
"""

import functools
from typing import NamedTuple

from rtkernels.runtime import DType

WARPGROUP_SIZE = 128
K_BYTES = 32

_PTX_TYPES = {
    DType.float16: "f16",
    DType.bfloat16: "bf16",
    DType.float8_e4m3fn: "e4m3",
    DType.float8_e5m2: "e5m2",
    DType.int8: "s8",
    DType.uint8: "u8",
}


class Form(NamedTuple):
    """A product of 64 rows of `a` and `n` columns of `b`: a multiple of 8 up to 256."""

    n: int
    a: DType
    b: DType


def headers(*forms: Form) -> dict[str, str]:
    """The `headers` of a `Kernel` that calls `wgmma` in these forms."""
    return {"wgmma_forms.cuh": _specializations(forms)}


@functools.cache
def _specializations(forms: tuple[Form, ...]) -> str:
    return "".join(
        f"template <> struct WgmmaForm<{form.n}, {form.a.cuda_name}, {form.b.cuda_name}> {{\n"
        f"{_issue(form, a_in_registers=False)}{_issue(form, a_in_registers=True)}}};\n"
        for form in dict.fromkeys(forms)
    )


def _issue(form: Form, *, a_in_registers: bool) -> str:
    is_integer = form.a in (DType.int8, DType.uint8)
    sum_type, sum_ptx, sum_constraint = ("int", "s32", "r") if is_integer else ("float", "f32", "f")
    sums = form.n // 2
    outputs = [f'"+{sum_constraint}"(d[{i}])' for i in range(sums)]
    inputs = ['"l"(b.bits())', '"r"(int(accumulate))', '"n"(int(TRANSPOSED_B))']
    b, accumulate, transposed_b = (f"%{sums + i}" for i in range(3))
    if a_in_registers:
        a_parameter, a = "const Fragment& a", _register_list(sums + 3, 4)
        inputs += [f'"r"(a[{i}])' for i in range(4)]
    else:
        a_parameter, a = "MatrixDescriptor a", f"%{sums + 3}"
        inputs += ['"l"(a.bits())']

    operands = [_register_list(0, sums), a, b, "p"]
    if not is_integer:
        operands += ["1", "1"]  # the signs of A and B
    if form.a.itemsize == 2:
        operands += [transposed_b] if a_in_registers else ["0", transposed_b]
    shape = f"m64n{form.n}k{K_BYTES // form.a.itemsize}"
    types = f"{sum_ptx}.{_PTX_TYPES[form.a]}.{_PTX_TYPES[form.b]}"
    return f"""\
  template <bool TRANSPOSED_B>
  static __device__ void issue({sum_type} (&d)[{sums}], {a_parameter}, MatrixDescriptor b,
                               bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0;"
                 "wgmma.mma_async.sync.aligned.{shape}.{types} {", ".join(operands)}; }}"
                 : {", ".join(outputs)}
                 : {", ".join(inputs)});
  }}
"""


def _register_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
