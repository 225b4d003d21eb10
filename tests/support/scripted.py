"""Servers on loopback whose replies a function gives, and a proxy of the kind that a cluster's nodes go out by."""

import re
import selectors
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import trustme


class Asked(NamedTuple):
    method: str
    target: str
    """As it is spelled in the request's first line."""
    headers: dict[str, str]
    """By their names in lower case."""


class Scripted(ThreadingHTTPServer):
    """`answer` gets each request, and returns a status, headers and a body. A CONNECT that gets 200 is tunnelled."""

    request_queue_size = 256

    def __init__(self, answer, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.log, self.sent = answer, [], []
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(certificate)
            self.socket = self.context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients hang up on replies and certificates that they refuse."""


def ranged(asked, content, **headers):
    """The reply of a server that holds this file."""
    headers = {"ETag": '"1"'} | {name.replace("_", "-"): value for name, value in headers.items()}
    if "range" not in asked.headers:
        return 200, headers, content
    first, last = map(int, re.findall(r"\d+", asked.headers["range"]))
    last = min(last, len(content) - 1)
    return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]


def private_authority(folder):
    """The files of a new authority, and of a certificate that it has issued for 127.0.0.1, with its key."""
    authority, files = trustme.CA(), (Path(folder, "authority.pem"), Path(folder, "issued.pem"))
    authority.cert_pem.write_to_path(files[0])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[1])
    return tuple(str(file.absolute()) for file in files)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 10, True

    def do_GET(self):
        asked = Asked(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.log.append(asked)
        status, headers, body = self.server.answer(asked)
        self.send_response_only(status)
        if self.command == "CONNECT" and status == 200:
            self.end_headers()
            return self._tunnel()
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass

    def _tunnel(self):
        self.close_connection = True
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as server, selectors.DefaultSelector() as ends:
            ends.register(server, selectors.EVENT_READ, self.connection)
            ends.register(self.connection, selectors.EVENT_READ, server)
            while ready := ends.select(self.timeout):
                for end, _ in ready:
                    piece = end.fileobj.recv(2**16)
                    if not piece:
                        return
                    end.data.sendall(piece)
