"""The package as it is installed, and its command."""

import pytest

import rtkernels as rk
from rtkernels.tools import cli
from tests.support import ON_GPU, run_python


def test_importing_loads_no_framework_and_no_cuda():
    loaded = run_python("import sys, rtkernels; print(*sys.modules)").split()
    assert not {"torch", "jax", "cupy", "cuda.bindings", "numpy", "tqdm"} & set(loaded)


def test_device_info_describes_where_the_tests_run():
    device = rk.device_info()
    assert (device.name == "simulator") != ON_GPU
    assert device.capability >= 80
    assert device.shared_bytes >= 99 * 1024


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"rtkernels {rk.__version__}\n"


@pytest.mark.parametrize("imports", ["rtkernels, numpy", "numpy, rtkernels"])
def test_numpy_learns_the_name_of_bfloat16(imports):
    assert run_python(f"import {imports}; print(numpy.ones(1, 'bfloat16').itemsize)") == "2\n"


def test_doctor_runs_a_kernel(capsys):
    assert cli.main(["doctor"]) == 0
    assert "gave the right result" in capsys.readouterr().out


def test_doctor_says_what_to_install():
    code = """
        import sys
        sys.modules["cupy"] = None
        from rtkernels.tools import cli
        assert cli.main(["doctor"]) == 1
    """
    assert "pip install '.[cuda1" in run_python(code, RTKERNELS_SIMULATE="0")


def test_inspect_needs_no_gpu():
    code = """
        import sys
        sys.modules["cupy"] = None
        from rtkernels.tools import cli
        call = "rmsnorm(float16[4, 4096], eps=1e-5)"
        sys.exit(cli.main(["inspect", call, "--target=sm_89", "--ptx"]))
    """
    output = run_python(code, RTKERNELS_SIMULATE="0")
    assert "spills         0 bytes" in output
    assert "shared memory  256 bytes" in output
    assert ".target sm_89" in output
    assert int(output.partition("registers")[2].split()[0]) > 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("rmsnorm", "is not a call"),
        ("rmsnorm(", "is not a call"),
        ("nothing(float16[4])", "found no op nothing"),
        ("rmsnorm(x)", "x is neither a literal nor dtype[shape]"),
        ("rmsnorm(float16[-4])", "not a whole number"),
        ("rmsnorm(int32[4])", "x has dtype int32"),
    ],
)
def test_inspect_explains_a_wrong_call(capsys, call, message):
    assert cli.main(["inspect", call]) == 1
    assert message in capsys.readouterr().err
