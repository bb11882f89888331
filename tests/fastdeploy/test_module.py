import re
import types

import pytest

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.runtime.device import TYPICAL_DEVICES
from tests.fastdeploy.support import ints, ops, to_paddle
from tests.support import ROOT

from rtkernels.compat.fastdeploy_ops import _kernels  # isort: skip (Paddle may be absent)


def test_every_name_is_called_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests/fastdeploy").glob("test_*.py"))
    assert len(ops.__all__) == 84
    assert set(ops.__all__) <= set(re.findall(r'(?:"|ops\.)(\w+)', tests))


def test_install_keeps_the_other_ops_and_unwraps_single_results():
    module = types.SimpleNamespace(save_output=print, noaux_tc=None)
    ops.install(module)
    assert vars(module).keys() == {"save_output", *ops.__all__}
    assert module.update_inputs is ops.update_inputs
    lengths = [to_paddle(ints(*x)) for x in ((4, 3), (4, 0), (0, 9))]
    assert module.speculate_get_seq_lens_output(*lengths).tolist() == [1, 3]


@pytest.mark.parametrize("path", sorted(_kernels.FOLDER.glob("*.cu")), ids=lambda path: path.stem)
def test_kernel_compiles(path):
    report = compile_offline(rk.Kernel(path, THREADS=_kernels.THREADS), TYPICAL_DEVICES["sm_80"])
    assert report.warnings == []
