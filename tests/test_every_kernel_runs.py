"""What the other tests have launched. `make test` runs this last, on the log of its two passes."""

import pytest

from rtkernels.runtime.device import PORTABLE_SHARED_BYTES
from rtkernels.runtime.source import KERNELS
from tests import launch_log

pytestmark = pytest.mark.after_the_rest

FILES = {path.relative_to(KERNELS).as_posix() for path in KERNELS.rglob("*.cu")}


def test_every_kernel_file_has_run():
    assert FILES - {entry.file for entry in launch_log.entries()} == set()


def test_every_portable_file_has_run_on_an_a100_within_any_cards_shared_memory():
    """Attention's tiles depend on the card; ops/test_shared_memory.py plans them for 99 KB."""
    on_a100 = [e for e in launch_log.entries() if e.target == "sm_80" and e.file in FILES]
    assert {entry.file for entry in on_a100} == {file for file in FILES if "/sm" not in file}
    large = {entry.file for entry in on_a100 if int(entry.shared_bytes) > PORTABLE_SHARED_BYTES}
    assert large <= {"attention/attention.cu"}
