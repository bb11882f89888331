import pytest

from examples import migrating


@pytest.fixture
def page():
    return migrating
