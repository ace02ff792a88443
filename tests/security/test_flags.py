import os

import pytest
from typer.testing import CliRunner

from kvferry_cli.main import app
from kvferry_cli.security_flags import SecurityFlags
from kvferry_common.errors import StartupError

SECRET = {"KVFERRY_CLUSTER_SECRET": "s" * 16}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
@pytest.mark.parametrize("server", ["for_worker", "for_coordinator", "for_local_fleet"])
def test_beyond_loopback_takes_a_secret_or_a_flag(server, host):
    with pytest.raises(StartupError, match="--allow-unauthenticated"):
        getattr(SecurityFlags(), server)(host)
    assert not getattr(SecurityFlags(allow_unauthenticated=True), server)(host).api_keys


def test_each_server_needs_the_key_to_its_own_door(environment):
    with pytest.raises(StartupError, match="KVFERRY_CLUSTER_SECRET"):
        SecurityFlags(api_key=["key"]).for_worker("0.0.0.0")
    environment.update(SECRET)
    assert SecurityFlags().for_worker("0.0.0.0").cluster_secrets.values == ("s" * 16,)
    with pytest.raises(StartupError, match="--api-key"):
        SecurityFlags().for_local_fleet("0.0.0.0")


def test_local_workers_are_locked_when_the_coordinator_is(environment):
    environment["KVFERRY_SSL_CERTFILE"] = "only the coordinator's"
    security = SecurityFlags(api_key=["a,b", "c"]).for_local_fleet("127.0.0.1")
    worker = SecurityFlags().for_worker("127.0.0.1")
    assert worker.api_keys.values == ("a", "b", "c")
    assert worker.cluster_secrets.values == security.cluster_secrets.values != ()
    assert "KVFERRY_SSL_CERTFILE" not in environment


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"api_key": [""]}, "--api-key is empty"),
        ({"api_key": ["correct horse"]}, "without spaces"),
        ({"ssl_keyfile": "key"}, "needs --ssl-certfile"),
        ({"ssl_cert_reqs": 2}, "needs --ssl-certfile and --ssl-ca-certs"),
        ({"ssl_cert_reqs": 1}, "0 or 2"),
        ({"ssl_certfile": "missing.pem"}, "cannot use missing.pem for TLS: No such file"),
        ({"ssl_ca_certs": __file__}, "cannot use .* for TLS: no certificate"),
    ],
)
def test_bad_settings_are_named(flags, cause):
    with pytest.raises(StartupError, match=cause):
        SecurityFlags(**flags).for_worker("127.0.0.1")


@pytest.mark.parametrize(("value", "cause"), [("correct horse", "without spaces"), ("", "empty")])
def test_a_variable_that_is_no_key_stops_the_start(environment, value, cause):
    environment.update(SECRET, KVFERRY_API_KEY=value)
    command = ["coordinator", "/no/model", "--worker=127.0.0.1:1", "--port=0", "--grpc-port=0"]
    with pytest.raises(StartupError, match=cause):
        CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.parametrize("spans_hosts", [False, True])
def test_local_workers_trust_the_network_only_if_their_ranks_cross_it(environment, spans_hosts):
    environment["KVFERRY_ALLOW_UNAUTHENTICATED"] = "1"
    SecurityFlags(allow_unauthenticated=True).for_local_fleet("0.0.0.0", spans_hosts=spans_hosts)
    assert ("KVFERRY_ALLOW_UNAUTHENTICATED" in environment) is spans_hosts
