import pytest

from tests.nxdi.stand_in import standing_in


@pytest.fixture(autouse=True)
def _stand_in(tmp_path):
    with standing_in(XDG_CACHE_HOME=str(tmp_path), BASE_COMPILE_WORK_DIR=str(tmp_path / "work")):
        yield
