"""Compiled kernels on disk, shared between processes."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ON_GPU, ROOT, checkout_environment, output_of, run_python, start_python

CALL = f"""
    import {"cupy" if ON_GPU else "numpy"} as xp, numpy, rtkernels as rk
    print(rk.rmsnorm(xp.asarray(numpy.full(64, 3.0, "float32")), eps=0.0).tolist()[0])
"""


def caching_in(folder):
    return {"CUPY_CACHE_DIR": str(folder), "XDG_CACHE_HOME": str(folder)}


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".cubin", ".so"))


def assert_works(output):
    assert float(output) == pytest.approx(1.0)


def test_eight_processes_on_an_empty_cache_then_a_truncated_entry(tmp_path):
    for process in [start_python(CALL, **caching_in(tmp_path)) for _ in range(8)]:
        assert_works(output_of(process))
    sizes = {entry: entry.stat().st_size for entry in entries(tmp_path)}
    assert sizes
    for entry, size in sizes.items():
        entry.write_bytes(entry.read_bytes()[: size // 2])
    assert_works(run_python(CALL, **caching_in(tmp_path)))
    assert all(entry.stat().st_size > size // 2 for entry, size in sizes.items())


# Not even root can write to these: the first cannot be made, and the second takes no new file.
@pytest.mark.parametrize("folder", ["/dev/null/cache", "/proc/self"])
def test_a_cache_that_cannot_be_written(folder):
    # CuPy fails to import without a cache folder, unless it is we who import it.
    call = "    import rtkernels; rtkernels.device_info()" + CALL
    assert_works(run_python(call, **caching_in(folder)))


def test_an_edited_header_recompiles_and_the_package_is_never_written(tmp_path):
    installed = tmp_path / "site" / "rtkernels"
    shutil.copytree(ROOT / "rtkernels", installed, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "kernels_cu", installed / "kernels_cu")
    files = sorted(installed.rglob("*"))
    call = f"    import sys; sys.path.insert(0, {str(installed.parent)!r})" + CALL
    environment = {**caching_in(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert_works(run_python(call, **environment))

    header = installed / "kernels_cu" / "common" / "reduce.cuh"
    header.write_text(header.read_text().replace("return a + b;", "return 2 * (a + b);"))
    assert float(run_python(call, **environment)) < 0.5
    assert sorted(installed.rglob("*")) == files


def test_a_tilde_in_the_cache_variables_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = "    import rtkernels; rtkernels.device_info()" + CALL
    assert_works(run_python(call, HOME=str(tmp_path / "home"), **caching_in("~/kept")))
    assert entries(tmp_path / "home" / "kept") == entries(tmp_path) != []


def test_a_full_disk_is_a_warning_of_the_call_and_of_doctor(tmp_path):
    """The disk is a small one that only this process sees, and temporary files go there too."""
    mount = f"mount -t tmpfs -o size=64k disk {tmp_path} && mkdir {tmp_path}/rtkernels"
    alone = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*alone, mount]).returncode:
        pytest.skip("cannot mount a disk")
    fill = f"head -c 64k /dev/zero > {tmp_path}/filler"
    doctor = subprocess.run(
        [*alone, f"{mount} && {fill} && {sys.executable} -m rtkernels doctor"],
        env=checkout_environment() | caching_in(tmp_path) | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "gave the right result" in doctor.stdout, doctor.stdout + doctor.stderr
    assert re.search("cache +WARNING .*No space left on device", doctor.stdout)
    assert doctor.stderr.count("will not be kept") == 1
