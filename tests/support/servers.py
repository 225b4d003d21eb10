"""Real servers on loopback, and a proxy that spoils their replies."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY, SECRET = "madeupkey", "made/up/secret"

_NGINX = """
{modules}
daemon off; master_process off; pid {work}/pid; error_log stderr crit;
events {{ worker_connections 2048; }}
http {{
    access_log off; sendfile on; keepalive_requests 1000000; client_body_temp_path {work}; proxy_temp_path {work};
    fastcgi_temp_path {work}; uwsgi_temp_path {work}; scgi_temp_path {work};
    {upstreams}
    server {{ listen 127.0.0.1:{port} {ssl}; location / {{ root {root}; autoindex on; }} {locations} }}
}}
"""
_APACHE = """
LoadModule mpm_event_module {modules}/mod_mpm_event.so
LoadModule authz_core_module {modules}/mod_authz_core.so
LoadModule dir_module {modules}/mod_dir.so
LoadModule autoindex_module {modules}/mod_autoindex.so
ServerName 127.0.0.1
Listen 127.0.0.1:{port}
PidFile {work}/pid
ErrorLog {work}/errors
DocumentRoot {root}
Options Indexes
IndexOptions FancyIndexing HTMLTable
"""


def program(name):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


@contextmanager
def nginx(root, work, modules="", locations="", upstreams="", tls=False):
    """Yields the address at which `root` is served, with index pages."""
    settings = {"root": root, "work": work, "port": (port := _free_port()), "modules": modules, "locations": locations}
    settings |= {"upstreams": upstreams, "ssl": "ssl" if tls else ""}
    (config := Path(work, "nginx.conf")).write_text(_NGINX.format(**settings))
    with _running([program("nginx"), "-e", "stderr", "-c", config], port):
        yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"


@contextmanager
def apache2(root, work):
    port, config = _free_port(), Path(work, "apache.conf")
    config.write_text(_APACHE.format(root=root, work=work, port=port, modules="/usr/lib/apache2/modules"))
    with _running([program("apache2"), "-X", "-d", work, "-f", config], port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def python(root, _):
    """`python -m http.server`, which has index pages and no ranges."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def s3(root, options=("--dir-cache-time", "0s")):
    """Yields the endpoint. Each folder of `root` is a bucket, whose changes it sees at once by default."""
    command = [
        program("rclone"),
        "serve",
        "s3",
        "--addr",
        f"127.0.0.1:{(port := _free_port())}",
        "--config",
        os.devnull,
    ]
    command += ["--auth-key", f"{KEY},{SECRET}", *options, "--etag-hash", "", "--read-only", "-q", root]
    with _running(command, port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def rclone_http(root):
    address = f"127.0.0.1:{(port := _free_port())}"
    with _running([program("rclone"), "serve", "http", "--addr", address, "--config", os.devnull, "-q", root], port):
        yield f"http://{address}"


def s3_options(endpoint):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request's path, and returns None, a status, "short", "stall", "drop" or "no ranges"."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.url = upstream.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.fault, self.log, self.closing = lambda path: None, [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients hang up on replies that they refuse."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 5, True

    def do_GET(self):
        fault, headers = self.server.fault(self.path), dict(self.headers)
        if isinstance(fault, int):
            return self._reply(fault, [("Content-Length", "0")], b"")
        if fault == "no ranges":
            headers.pop("Range", None)
        connection = http.client.HTTPConnection(self.server.upstream, timeout=10)
        connection.request(self.command, self.path, headers=headers)
        body = (reply := connection.getresponse()).read()
        connection.close()
        self.server.log.append((self.path, headers, len(body)))
        kept = [each for each in reply.getheaders() if each[0].lower() not in ("transfer-encoding", "connection")]
        kept = [(name, value.replace(self.server.upstream, self.server.url[7:])) for name, value in kept]
        kept += [("Content-Length", len(body))] * (reply.getheader("Content-Length") is None)
        self.close_connection = fault in ("short", "stall", "drop")
        if fault != "drop":
            self._reply(reply.status, kept, body[: len(body) // 2] if self.close_connection else body)
        if fault == "stall":
            self.server.closing.wait(5)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _running(command, port):
    with subprocess.Popen(command) as process:
        try:
            for _ in range(400):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                time.sleep(0.025)
            yield
        finally:
            process.kill()
