import pytest

from support.records import Case


@pytest.fixture
def case(request, tmp_path):
    return Case(*request.param, tmp_path)
