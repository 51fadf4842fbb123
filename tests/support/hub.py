"""As much of the Hugging Face hub as listing and downloading files takes, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants, hf_api

from tercet.model.hub import remote

SILENCE = "silence"
RETRY_AFTER_S = 37


class Hub:
    """Serves each folder under its name. `listing` is "siblings", "tree", or None for a mirror that has only files.

    `fault`, a status or `SILENCE`, is the answer to every request in whose method and path `fault_on` is found.
    """

    def __init__(self, folders, listing=None):
        self.folders, self.listing = folders, listing
        self.commit, self.fault, self.fault_on = "1" * 40, None, ""
        self.absent = 404
        self.requests, self.url, self.closed = [], None, threading.Event()

    def content(self, path):
        if file := re.fullmatch(r"/(.+?)/resolve/[^/]+/(.+)", path):
            found = file[1] in self.folders and self.folders[file[1]] / file[2]
            return found.read_bytes() if found and found.is_file() else None
        asked = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(revision|tree)/.+", path)
        if not (asked and self.listing and (folder := self.folders.get(asked[1]))):
            return None
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        if asked[2] == "tree":
            return json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]).encode()
        siblings = [{"rfilename": name} for name in names if self.listing == "siblings"]
        return json.dumps({"id": asked[1], "sha": self.commit, "siblings": siblings}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        state, path = self.server.state, urlsplit(self.path).path
        state.requests.append(request := f"{self.command} {path}")
        fault = state.fault if state.fault_on in request else None
        if fault == SILENCE:
            state.closed.wait()
            return b""
        content = None if fault else state.content(path)
        self.send_response(fault or (state.absent if content is None else 200))
        self.send_header("Content-Length", len(content or b""))
        if fault == 429:
            self.send_header("Retry-After", RETRY_AFTER_S)
        if content is not None:
            self.send_header("X-Repo-Commit", state.commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        return content or b""

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def hub(folders, listing=None):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.state = Hub(folders, listing)
        server.state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.state
        finally:
            server.state.closed.set()
            server.shutdown()


@contextlib.contextmanager
def mirror_of(folders, monkeypatch, cache):
    """A hub that this process fetches from."""
    with hub(folders) as served:
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", served.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", served.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
        monkeypatch.setattr(remote, "_RETRY_WAITS_S", (0, 0))
        yield served
