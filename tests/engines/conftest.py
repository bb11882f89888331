"""A test module names its `ENGINE`, and in `SMALL` the options that every job starts from."""

import contextlib

import pytest

from tests.engines import models
from tests.engines.launch import Session

collect_ignore = ["inside"]  # it imports the engines


@pytest.fixture(scope="module")
def session(request, tmp_path_factory):
    engine = request.module.ENGINE
    with contextlib.closing(Session(engine, tmp_path_factory.mktemp(engine))) as started:
        yield started


@pytest.fixture
def serve(request, session, tmp_path):
    def serve(model, rounds, **options):
        folder = model if isinstance(model, str) else models.save(model, tmp_path)
        result = session.serve(rounds, model=folder, **(request.module.SMALL | options))
        assert result["late_builds"] == [], "a request would wait for these kernels"
        assert result["overlaps"], "on a GPU, a step is scheduled while the one before it runs"
        return result

    return serve
