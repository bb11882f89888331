"""Ops declared outside the library."""

import enum
import logging
import textwrap

import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_close, device, fetch

SHIFT = """
    #include "common/arrays.cuh"

    struct Line {
      float slope;
      int offsets[2];
    };

    struct Params {
      bool negate;
      const float* x;
      Line line;
      int64_t large;
      Integers picks;
      Floats gains;
      float* y;
    };

    extern "C" __global__ void shift(Params p) {
      const int i = threadIdx.x;
      const float value = p.x[p.picks[i]] * p.gains[i] * p.line.slope + p.line.offsets[i % 2];
      p.y[i] = (p.negate ? -value : value) + (SIDE == Side::right ? p.large >> 40 : 0);
    }
"""


class Side(enum.Enum):
    left = "left"
    right = "right"


def declare(folder, code=SHIFT, constants=None, without=None):
    file = folder / "shift.cu"
    file.write_text(textwrap.dedent(code))

    class Shift(rk.Op):
        x: rk.Spec
        picks: rk.Spec | int
        gains: rk.Spec | float = 1.0
        side: Side = Side.right

        def check(self):
            return rk.Spec(self.x.require("float32", (4,)).shape, "float32")

        def index_ranges(self):
            if isinstance(self.picks, rk.Spec):
                yield self.picks, 0, 3

        def plan(self, y, device):
            line = dict(slope=0.5, offsets=(10, 20))
            params = dict(negate=True, x=self.x, line=line, large=3 << 40, y=y)
            params.update(picks=self.picks, gains=self.gains)
            params.pop(without, None)
            kernel = rk.Kernel(file, THREADS=4, SIDE=self.side, **(constants or {}))
            yield rk.Launch(kernel, grid=1, params=params)

    return Shift


@pytest.fixture
def x():
    return device([2, 4, 6, 8], "float32")


def test_every_kind_of_field_arrives(tmp_path, x, caplog):
    shift = declare(tmp_path)
    picks = device([3, 9, 2, 9, 1, 9, 0, 9], "int64")[::2]
    with caplog.at_level(logging.INFO, "rtkernels"):
        assert_close(shift.call(x, picks), [-11, -20, -9, -18])
    assert caplog.messages[0].startswith("built shift(THREADS=4, SIDE=Side.right) for ")
    assert_close(shift.call(x, 1, device([1, 2, 3, 4], "float32")), [-9, -21, -13, -25])
    assert_close(shift.call(x, picks=device(1, "int32"), gains=0, side="left"), [-10, -20] * 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_floats_take_every_float_dtype(tmp_path, x, dtype):
    gains = device([1, 9, 2, 9, -3, 9, 0.5, 9], dtype)[::2]
    assert_close(declare(tmp_path).call(x, 1, gains), [-9, -21, -1, -18])


def test_infinity_nan_and_size_t_need_no_header(tmp_path, x):
    results = "constexpr float results[] = {INFINITY, -INFINITY, NAN, sizeof(size_t)};"
    code = SHIFT.replace("int64_t large", "size_t large")
    code = code.replace("p.y[i] = ", f"{results} p.y[i] = results[i]; //")
    assert_close(declare(tmp_path, code).call(x, 0), [np.inf, -np.inf, np.nan, 8])


def test_arguments_are_held_to_their_annotations(tmp_path, x):
    shift = declare(tmp_path)
    with pytest.raises(ValueError, match="side is 'up'; expected 'left' or 'right'"):
        shift.call(x, 0, side="up")
    with pytest.raises(TypeError, match=r"picks is 0\.5; expected an array or an int"):
        shift.call(x, 0.5)
    with pytest.raises(TypeError, match="picks has dtype float32; expected int32 or int64"):
        shift.call(x, x)
    with pytest.raises(TypeError, match="unexpected keyword argument 'gain'"):
        shift.call(x, 0, gain=2.0)


@pytest.mark.parametrize(
    ("field", "first", "takes", "refuses"),
    [
        ("const int* __restrict__ x", "p.x[0]", "int32", "int64"),
        ("float const *const x", "p.x[0]", "float32", "int32"),
        ("const T* x", "p.x[0]", "int16", "float16"),
        ("Index* x", "p.x[0]", "int64", "float64"),
        ("unsigned long long* x", "p.x[0]", "uint64", "uint32"),
        ("const uint8_t* x", "p.x[0]", "bool", "float32"),
        ("Rows<const float> x", "p.x.data[0]", "float32", "bfloat16"),
        ("Rows<T> x", "p.x.data[0]", "int16", "uint16"),
    ],
)
def test_a_pointer_takes_only_its_dtype(tmp_path, field, first, takes, refuses):
    (tmp_path / "first.cu").write_text(
        f"""#include "common/arrays.cuh"\nusing Index = long long;
        struct Params {{ {field}; unsigned int a; size_t b; short c; int* y; }};
        extern "C" __global__ void first(Params p) {{ *p.y = {first} + p.a + (p.b >> 40) + p.c; }}
        """
    )

    class First(rk.Op):
        x: rk.Spec

        def check(self):
            return rk.Spec((1,), "int32")

        def plan(self, y, device):
            kernel = rk.Kernel(tmp_path / "first.cu", THREADS=1, T=rk.DType.int16)
            yield rk.Launch(kernel, grid=1, params=dict(x=self.x, a=20, b=300 << 40, c=-4000, y=y))

    assert fetch(First.call(device([1, 0], takes))).tolist() == [1 + 20 + 300 - 4000]
    with pytest.raises(TypeError, match=f"x has dtype {refuses}; expected .*{takes}"):
        First.call(device([1, 0], refuses))


def test_a_compile_error_points_at_the_users_file_and_line(tmp_path, x):
    shift = declare(tmp_path, SHIFT.replace("const int i = threadIdx.x", "const int i = oops"))
    with pytest.raises(rk.CompileError, match=rf"{tmp_path}/shift\.cu[(:]20\b.*oops"):
        shift.call(x, 0)


def test_a_missing_header_is_named(tmp_path, x):
    with pytest.raises(rk.CompileError, match=r"shift\.cu\(2\): there is no file common/nothing"):
        declare(tmp_path, SHIFT.replace("arrays", "nothing")).call(x, 0)


def test_a_forgotten_field_is_reported(tmp_path, x):
    with pytest.raises(TypeError, match=r"Params has the fields .*'large'"):
        declare(tmp_path, without="large").call(x, 0)


def test_a_string_is_no_constant(tmp_path, x):
    with pytest.raises(TypeError, match="constant NAME is 'text'"):
        declare(tmp_path, constants={"NAME": "text"}).call(x, 0)


def test_check_mode_names_the_bad_entry(tmp_path, x, monkeypatch):
    monkeypatch.setenv("RTKERNELS_CHECK", "1")
    shift = declare(tmp_path)
    assert np.isfinite(fetch(shift.call(x, device([0, 1, 2, 3], "int32")))).all()
    with pytest.raises(ValueError, match=r"picks\[2\] is 4; expected at most 3"):
        shift.call(x, device([0, 1, 4, 3], "int32"))
    with pytest.raises(ValueError, match=r"picks\[0\] is -1; expected at least 0"):
        shift.call(x, device([0, 1, 2, -1], "int64")[::-1])
