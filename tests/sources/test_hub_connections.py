"""Requests over TLS and through a tunnel, each from a process of its own."""

import os
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading

import pytest
import trustme

from tests.support.hub import FakeHub

READER = """
import multiprocessing, os, sys
from screener.core.errors import ScreenerError
from screener.core.retries import Retries
from screener.sources import folders, targets
from screener.sources.hub.client import client
client().retries = Retries(tries=1, patience=float(os.environ.get("PATIENCE", 20)))

def read():
    with folders.open_folder(targets.resolve("o/m")) as folder:
        print(folder.files["model.safetensors"].read_spans([(0, 2), (9002, 9004)]), flush=True)

try:
    read()
except ScreenerError as error:
    sys.exit(str(error))
"""
EXPECTED = "[b'01', b'23']\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with FakeHub(tls=tls) as hub:
        hub.publish("o/m", {"model.safetensors": "0123456789" * 1000})
        yield hub


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.heads.append(head)
        if self.server.answer != 200:
            if self.server.answer:
                self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % self.server.answer)
            self.rfile.read()
            return
        port = int(head.split()[1].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as onward:
            self.wfile.write(b"HTTP/1.1 200 -\r\n\r\n")
            other = {onward: self.request, self.request: onward}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.fixture
def tunnel():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.heads, server.answer = [], 200
        proxy = f"me:s3%40cret@127.0.0.1:{server.server_address[1]}"
        server.settings = {"https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read(then="", **environment):
    command = [sys.executable, "-c", READER + then]
    environment = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)


def test_a_fork_can_read_too_and_nothing_complains_at_exit(hub):
    then = 'multiprocessing.get_context("fork").Process(target=read).start()'
    outcome = read(then=then, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (outcome.stdout, outcome.stderr) == (EXPECTED * 2, "")


def test_an_unknown_certificate_is_refused(hub, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    outcome = read(SSL_CERT_FILE=str(tmp_path / "other.pem"))
    assert "certificate verify failed" in outcome.stderr
    assert hub.count() == 0


def test_a_tunnel_gets_its_login_and_the_hub_gets_only_its_token(hub, tunnel):
    assert read(**tunnel.settings, HF_TOKEN=hub.token).stdout == EXPECTED
    assert {head.split()[1].partition(":")[0] for head in tunnel.heads} == {
        "127.0.0.1",
        "localhost",
    }
    assert all("Basic bWU6czNAY3JldA==" in head and "hf_" not in head for head in tunnel.heads)
    assert not any("proxy-authorization" in request.headers for request in hub.requests)


@pytest.mark.parametrize(("answer", "words"), [(407, "407"), (None, "timed out")])
def test_a_refusing_or_silent_tunnel_is_named_without_its_password(hub, tunnel, answer, words):
    tunnel.answer = answer
    outcome = read(**tunnel.settings, PATIENCE="0.5")
    assert words in outcome.stderr
    assert "any proxy" in outcome.stderr
    assert "cret" not in outcome.stderr
