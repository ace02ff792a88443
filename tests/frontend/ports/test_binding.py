import runpy
import socket
import sys

import pytest

from kvferry_frontend import ports


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's build of it lacks the name")
def test_condas_python_limits_unsent_bytes_too(monkeypatch):
    option = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with runpy.run_path(ports.__file__)["bind_http"]("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, option) == 128 << 10
