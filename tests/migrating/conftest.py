import pytest

from tests.migrating.page import compositions


@pytest.fixture
def page():
    return compositions()
