"""A real S3 server on loopback, behind a relay that counts, delays and fails requests.

    with running_s3(folder) as s3, patch.dict(os.environ, s3.environment):
        url = s3.new_bucket()
        s3.upload(f"{url}/run/checkpoint-5", {"config.json": b"{}"})

The environment names the endpoint and dummy keys, so no client looks for others on the network.
"""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

from obstore.store import S3Store

from tests.support.daemons import request, wait_until

MINIO = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))
KEY, SECRET = "dummy-access-key", "dummy-secret-key"


class Relay(ThreadingTCPServer):
    """Passes on requests that have no body, byte for byte, so that their signatures hold."""

    daemon_threads, request_queue_size = True, 512

    def __init__(self, upstream, latency=0.0, bytes_per_second=None):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream, self.latency, self.rate = upstream, latency, bytes_per_second
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.bytes_sent = 0
        self.intercept = lambda head: None
        """Given a request's head, it may return the status and body to answer with."""
        self._link, self._free_at = threading.Lock(), 0.0

    def fail(self, status, code, *, times=10**6, matching=""):
        """With an error as S3 words it."""
        tries = count()
        body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>"
        self.intercept = lambda head: matching in head and next(tries) < times and (status, body)

    def heal(self):
        self.intercept = lambda head: None

    def pace(self, size):
        """All connections share one link."""
        with self._link:
            self.bytes_sent += size
            if not self.rate:
                return
            self._free_at = due = max(self._free_at, time.monotonic()) + size / self.rate
        time.sleep(max(due - time.monotonic(), 0))


class _Connection(BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), socket.create_connection(relay.upstream) as server:
            threading.Thread(target=self._pass_back, args=[server], daemon=True).start()
            while head := client.recv(1 << 16):
                relay.requests.append(head.decode())
                time.sleep(relay.latency)
                if answer := relay.intercept(head.decode()):
                    body = answer[1].encode()
                    reply = b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n" % (answer[0], len(body))
                    client.sendall(reply + (b"" if head.startswith(b"HEAD") else body))
                else:
                    server.sendall(head)
            server.shutdown(socket.SHUT_RDWR)

    def _pass_back(self, server):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := server.recv_into(buffer):
                self.server.pace(size)
                self.request.sendall(buffer[:size])
            self.request.shutdown(socket.SHUT_RDWR)


class S3:
    def __init__(self, root, endpoint, relay):
        self.root, self.endpoint, self.relay = root, endpoint, relay
        self.environment = {
            "AWS_ENDPOINT_URL": relay.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        self._numbers = count()

    def store(self, url):
        """For writing. It goes past the relay."""
        return S3Store(
            url.split("/")[2],
            endpoint=self.endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )

    def new_bucket(self):
        name = f"bucket{next(self._numbers)}"
        (self.root / name).mkdir()
        return f"s3://{name}"

    def upload(self, url, files):
        """A folder, or a mapping of names to bytes."""
        if not isinstance(files, dict):
            files = {str(p.relative_to(files)): p for p in Path(files).rglob("*") if p.is_file()}
        store = self.store(url)
        for name, content in files.items():
            store.put("/".join([*url.split("/")[3:], name]), content)

    def delete(self, url):
        store = self.store(url)
        store.delete([each["path"] for each in store.list("/".join(url.split("/")[3:])).collect()])


@contextmanager
def running_s3(root, **link):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    endpoint = f"http://127.0.0.1:{address[1]}"
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    command = [MINIO, "server", root, "--quiet", "--address", endpoint.removeprefix("http://")]
    environment = {"HOME": str(root.parent)} | {f"MINIO_{k}": v for k, v in settings.items()}

    def is_ready():
        with suppress(OSError):
            return request(f"{endpoint}/minio/health/cluster")[0] == 200

    with subprocess.Popen(command, env=environment) as server, Relay(address, **link) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        try:
            wait_until(is_ready)
            yield S3(root, endpoint, relay)
        finally:
            server.kill()
            relay.shutdown()
