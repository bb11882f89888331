"""Every kernel file compiles with NVRTC for every target that would use it. Needs no GPU."""

import contextlib
import functools
import re

import pytest

from rtkernels.backends.cuda.nvrtc import as_cupy_passes, compile_offline, compiler_input
from rtkernels.runtime.device import PORTABLE_SHARED_BYTES, TYPICAL_DEVICES, stand_in
from rtkernels.runtime.recording import record
from rtkernels.runtime.source import KERNELS, read
from tests import compilers
from tests.conformance.examples import collect
from tests.machine_code import spills_in_main_loops

TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
FILES = sorted(path.relative_to(KERNELS).as_posix() for path in KERNELS.rglob("*.cu"))
FILES = [file for file in FILES if "/sm100/" not in file]  # test_cards.py has those
H100 = TYPICAL_DEVICES["sm_90a"]


@functools.cache
def kernels_for(target):
    found = {}
    for example in collect("FULL_SIZE"):
        call = example.function, example.args, example.kwargs
        found.update({kernel: None for _, kernel in record(*call, device=TYPICAL_DEVICES[target])})
    return list(found)


def variants(file, target):
    """All variants for the two main targets. The rest take one, to keep the suite quick."""
    is_hopper_only = "/sm90/" in file
    planned_for = "sm_90a" if is_hopper_only else target
    chosen = [kernel for kernel in kernels_for(planned_for) if kernel.file == file]
    portable = [kernel for kernel in kernels_for("sm_80") if kernel.file == file]
    kernels = chosen if chosen and target in ("sm_80", "sm_90a") else (chosen or portable)[:1]
    assert kernels, f"no FULL_SIZE example in tests/conformance/examples uses {file}"
    return kernels


@functools.cache
def compiled(kernel, target):
    return compile_offline(kernel, TYPICAL_DEVICES[target])


def assert_clean(report, kernel, device):
    assert report.warnings == [], kernel
    knows_the_card = device.hopper or kernel.name == "attention"
    assert report.shared_bytes <= (device.shared_bytes if knows_the_card else PORTABLE_SHARED_BYTES)


def tolerated_spills(kernel):
    """Hopper's FP8 prefill loads a word in each step, and spills another where it masks."""
    is_fp8 = kernel.name == "attention_sm90" and kernel.constants["Query"] == "float8_e4m3fn"
    return 3 if is_fp8 else 0


@pytest.mark.parametrize(
    ("file", "target"),
    [(f, t) for f in FILES for t in TARGETS if t == "sm_90a" or "/sm90/" not in f],
)
def test_kernel_compiles(file, target):
    device = TYPICAL_DEVICES[target]
    for kernel in variants(file, target):
        report = compiled(kernel, target)
        assert_clean(report, kernel, device)
        assert spills_in_main_loops(report) <= tolerated_spills(kernel), kernel


def test_hoppers_mla_spills_nothing_even_with_stream_k_over_codes():
    """Its roles have the fewest registers there, and the most to remember."""
    kernels = variants("mla/sm90/mla_sm90.cu", "sm_90a")
    assert any(k.constants["SPLITS_KEYS"] and k.constants["HAS_PACKED_ROWS"] for k in kernels)
    assert [k for k in kernels if compiled(k, "sm_90a").spilled_bytes] == []


@pytest.mark.parametrize("file", FILES)
def test_opening_comments_state_the_constants_that_python_gives(file):
    for kernel in variants(file, "sm_80") + variants(file, "sm_90a"):
        source = read(kernel)
        openings = " ".join(re.findall(r'^#line 1 ".*\n((?://.*\n)+)', source.body, re.MULTILINE))
        used = set(kernel.constants) & set(re.findall(r"\w+", source.declarations))
        assert used - {"THREADS", *re.findall(r"\w+", openings)} == set()


@pytest.fixture(scope="module")
def process_with():
    """A process that has one of the NVRTCs loaded."""
    with contextlib.ExitStack() as processes:

        @functools.cache
        def start(name):
            if not (compilers.FOLDER / name).is_dir():
                pytest.skip(f"`make test` installs the {name} NVRTC")
            return processes.enter_context(compilers.start(name))

        yield start


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("nvrtc", ["oldest", "newest"])
def test_kernel_compiles_with_other_versions(process_with, nvrtc, file):
    """Another ptxas may serialize a wgmma in any variant, so both get all of Hopper's."""
    kernels = variants(file, "sm_90a")
    for kernel in kernels if "/sm90/" in file else kernels[:1]:
        report = process_with(nvrtc).submit(compile_offline, kernel, H100).result()
        assert_clean(report, kernel, H100)


def test_the_oldest_and_the_newest_are_those_that_we_claim(process_with):
    assert process_with("oldest").submit(compilers.version).result() == (12, 8)
    assert process_with("newest").submit(compilers.version).result() >= (13, 5)


def without_header_paths(options):
    return sorted(option for option in options if not option.startswith("-I"))


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("recurrent/sm90/delta_chunked_sm90.cu", "sm_90a"),
        ("norm/rmsnorm.cu", "sm_80"),
        ("norm/rmsnorm.cu", "sm_120"),
    ],
)
def test_cupys_own_code_passes_those_options_to_the_oldest(process_with, file, target):
    kernel, device = variants(file, target)[0], TYPICAL_DEVICES[target]
    text, options = compiler_input(kernel, device)
    process = process_with("oldest")
    passed, cubin = process.submit(compilers.through_cupy, text, options, device).result()
    assert without_header_paths(passed) == sorted(as_cupy_passes(options))
    assert f".text.{kernel.name}".encode() in cubin


TRIVIAL = 'extern "C" __global__ void trivial() {}'


def test_the_users_own_kernels_get_cupys_options(process_with):
    call = compilers.through_cupy, TRIVIAL, ("-DMINE",), H100
    passed, _ = process_with("oldest").submit(*call).result()
    assert without_header_paths(passed) == sorted(
        ["-DMINE", "--std=c++17", "-ftz=true", "-arch=sm_90", "--device-as-default-execution-space"]
    )


def test_a_full_disk_under_cupys_cache_is_a_warning(process_with):
    call = compilers.through_cupy_onto_a_full_disk, TRIVIAL, H100
    cubin, warnings, variables = process_with("oldest").submit(*call).result()
    assert cubin.startswith(b"\x7fELF")
    assert "No space left on device" in warnings
    assert "CUPY_CACHE_IN_MEMORY" not in variables


@pytest.mark.parametrize(("target", "has_fp8"), [("sm_80", False), ("sm_89", True)])
def test_a_stand_in_gets_its_own_machine_code_with_the_lesser_cards_paths(target, has_fp8):
    kernel = next(k for k in variants("quant/quantize.cu", "sm_80") if "e4m3" in repr(k))
    report = compile_offline(kernel, stand_in(H100, TYPICAL_DEVICES[target]), H100)
    assert report.warnings == []
    assert ".target sm_90\n" in report.ptx
    assert "griddepcontrol" not in report.ptx
    assert ("e4m3x2" in report.ptx) == has_fp8
