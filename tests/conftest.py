import contextlib
import zlib

import numpy as np
import pytest

from tests.comm.ranks import Ranks


@pytest.fixture
def rng(request):
    """Random numbers that differ between tests but not between runs."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="session")
def ranks():
    with contextlib.closing(Ranks()) as processes:
        yield processes
