"""Runs this folder's tests on NIXL's libfabric plugin, which needs a network of its own."""

import pytest

from tests.support.fabrics import pass_on_libfabric


@pytest.mark.extended
def test_in_a_namespace(tmp_path):
    pass_on_libfabric(tmp_path, "tests/transport")
