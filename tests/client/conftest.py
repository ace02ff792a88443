from tests.frontend.serving import address, server, source  # noqa: F401
