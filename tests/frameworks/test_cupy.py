import gc
import time

import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_close, device, xp

pytestmark = pytest.mark.gpu


def test_a_graph_holds_its_temporaries_until_it_is_gone():
    pool, x = xp.cuda.MemoryPool(), device(np.full((64, 136), 3.0), "float32")
    with xp.cuda.using_allocator(pool.malloc), xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        rk.rmsnorm(rk.rmsnorm(x), out=x)  # compiled in the middle of the capture
        graph = stream.end_capture()
        graph.launch()
        assert_close(x, np.ones(x.shape))
        rk.rmsnorm(x, out=x)
        assert pool.used_bytes() >= x.nbytes
        del graph
        gc.collect()
        for _ in range(200):  # the driver reports the end from a thread of its own
            rk.rmsnorm(x, out=x)
            stream.synchronize()
            if pool.used_bytes() == 0:
                break
            time.sleep(0.01)
        assert pool.used_bytes() == 0
