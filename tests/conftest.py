import os

import pytest

from tests.support.models import write_tiny_model

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Hundreds of processes are started, and each would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
