"""Promise 11: nobody else gets in. Every stranger here is the test's own, on its own listener."""

import contextlib
import os
import pickle
import socket
import ssl
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from cgraph.channels import links
from cgraph.process import handshake, network
from cgraph.process.network import Network
from cgraph.process.service import Service, dial
from tests.channels.conftest import LOOPBACK, SECRET, Channel
from tests.support import ROOT, tls_variables


@pytest.fixture
def service():
    with contextlib.closing(Service(SECRET, LOOPBACK)) as opened:
        yield opened


def listening():
    return {(*c.laddr,) for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def knock(service):
    return socket.create_connection((service.address.host, service.address.port), 30)


def hear_out(connection):
    heard = b""
    with connection, contextlib.suppress(ConnectionError):
        while more := connection.recv(4096):
            heard += more
    return heard


def admits(service, nearby=False, address=None):
    with dial(address or service.address, SECRET, (7, 7), LOOPBACK, nearby) as connection:
        service.take((7, 7), bool).close()
        return connection.family


@pytest.mark.parametrize("nearby", [False, True])
def test_a_wrong_secret_is_turned_away(service, nearby):
    with pytest.raises(ConnectionError, match="handshake"):
        dial(service.address, b"guess", (7, 7), LOOPBACK, nearby)
    with pytest.raises(ConnectionAbortedError):
        service.take((7, 7), lambda: True)
    assert admits(service, nearby)


def test_a_listener_must_prove_the_secret_too():
    ours, impostor = socket.socketpair()
    impostor.sendall(os.urandom(64))
    with ours, impostor, pytest.raises(handshake.HandshakeError, match="secret"):
        handshake.introduce(ours, 0, SECRET, (1, 1))


def test_garbage_is_dropped_and_never_unpickled(service, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    stranger = knock(service)
    stranger.sendall(pickle.dumps(Trap()) * 10)
    assert len(hear_out(stranger)) <= 32
    assert not (tmp_path / "sprung").exists()
    assert admits(service)


def test_silent_strangers_crowd_nobody_out_and_are_dropped(service, monkeypatch):
    monkeypatch.setattr("cgraph.process.listener.HANDSHAKE_SECONDS", 3600)
    crowd = [knock(service) for _ in range(200)]
    assert admits(service)
    hear_out(crowd[0])  # the oldest has had to make room
    monkeypatch.setattr("cgraph.process.listener.HANDSHAKE_SECONDS", 0.05)
    assert len(hear_out(knock(service))) == 32
    for stranger in crowd:
        stranger.close()


def test_it_listens_only_on_the_nodes_address_and_within_the_port_range(service):
    assert listening() == {("127.0.0.1", service.address.port)}
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        taken = Network("127.0.0.1", range(port, port + 1))
        with pytest.raises(OSError, match="widen CGRAPH_PORT_RANGE"):
            Service(SECRET, taken)
    with contextlib.closing(Service(SECRET, taken)) as second:
        assert second.address.port == port
        assert admits(second)


def test_services_share_a_port_and_each_has_its_own_secret(service):
    with contextlib.closing(Service(b"another", LOOPBACK)) as other:
        assert listening() == {("127.0.0.1", other.address.port)}
        with pytest.raises(ConnectionError, match="handshake"):
            dial(other.address, SECRET, (7, 7), LOOPBACK)
    with pytest.raises(ConnectionError, match="handshake"):
        dial(other.address, b"another", (7, 7), LOOPBACK)
    assert admits(service)
    service.close()
    assert not listening()


@pytest.mark.parametrize(
    ("ports", "timeout"),
    [("80", "-80"), ("9-1", "0.5"), ("1-70000", "86401"), ("a-b", "1.2.3"), ("nan", "nan")],
)
def test_bad_settings_are_named(monkeypatch, ports, timeout):
    for variable, text, read in [
        ("CGRAPH_PORT_RANGE", ports, network.ports_from_environment),
        ("CGRAPH_LINK_TIMEOUT", timeout, network.timeout_from_environment),
    ]:
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=f"^{variable} must.*{text}"):
            read()


def test_a_peer_in_another_container_is_reached_by_tcp(service):
    assert admits(service, nearby=True) == socket.AF_UNIX
    assert admits(service, True, replace(service.address, local="elsewhere")) == socket.AF_INET


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_user_gets_shared_memory_through_the_socket(service):
    if not (child := os.fork()):
        try:
            os.setuid(65534)
            end = links.offer(
                dial(service.address, SECRET, (1, 1), LOOPBACK, True), reads=False, messages=8
            )
            Channel(end, None).send(b"x" * 100_000)
        finally:
            os._exit(0)
    reader = links.accept(service.take((1, 1), bool), reads=True)
    assert reader.shared
    assert bytes(reader.read(30)) == b"x" * 100_000
    os.waitpid(child, 0)


def test_with_tls_nothing_is_said_in_plain_text_or_to_another_authority(
    use_tls, monkeypatch, tmp_path
):
    with contextlib.closing(Service(SECRET, LOOPBACK)) as service:
        with dial(service.address, SECRET, (1, 1), LOOPBACK, False) as connection:
            assert isinstance(connection, ssl.SSLSocket)
        plain = knock(service)
        plain.sendall(bytes(80))
        assert len(hear_out(plain)) < 32  # an alert at most, and no challenge
        (tmp_path / "other").mkdir()
        for name, value in tls_variables(tmp_path / "other").items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ConnectionError, match="CERTIFICATE"):
            dial(service.address, SECRET, (1, 2), LOOPBACK, False)


STARVED = """
import contextlib, resource, socket
from cgraph.process.service import Service, dial
from tests.channels.conftest import LOOPBACK, SECRET
from tests.support import wait_until

service, caller = Service(SECRET, LOOPBACK), socket.socket(socket.AF_UNIX)
usual = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))  # so giving up the spare is no help
caller.settimeout(30)
caller.connect("\\0" + service.address.local)
with contextlib.suppress(ConnectionResetError):
    assert not caller.recv(1)
resource.setrlimit(resource.RLIMIT_NOFILE, usual)
wait_until(lambda: dial(service.address, SECRET, (1, 2), LOOPBACK, True).family == socket.AF_UNIX)
service.close()
"""


def test_a_listener_with_no_descriptor_at_all_hangs_up_and_later_recovers():
    assert subprocess.call([sys.executable, "-c", STARVED], cwd=ROOT) == 0
