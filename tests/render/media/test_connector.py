"""Every URL here leads to a server that the test starts. `127.0.0.1` is its allowed name, and `localhost` is not."""

import contextlib
import gzip
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from tercet.runtime.settings import RenderSettings
from tercet_render.media.connector import MediaConnector
from tercet_render.media.errors import BadMedia

CONTENT, MOST = bytes(range(256)), 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        route, _, query = self.path.partition("?")
        with contextlib.suppress(OSError):
            match route:
                case "/to":
                    self.answer(302, Location=unquote(query))
                case "/loop":
                    self.answer(307, Location="/loop")
                case "/missing":
                    self.answer(404)
                case "/packed":
                    self.answer(200, gzip.compress(bytes(100 * MOST)), **{"Content-Encoding": "gzip"})
                case "/chunks":
                    self.answer(200, b"1\r\na\r\n2\r\nbc\r\n0\r\n\r\n", **{"Transfer-Encoding": "chunked"})
                case "/endless":
                    self.answer(200)
                    while True:
                        self.wfile.write(CONTENT)
                case "/slow-headers" | "/slow-body":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * (route == "/slow-body"))
                    while True:
                        self.wfile.write(b"a")
                        time.sleep(0.05)
                case _:
                    self.answer(200, CONTENT, **{"Content-Length": len(CONTENT)})

    def answer(self, status, body=b"", **headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def read(url, seconds=60, **flags):
    flags = {"allowed_media_domains": ["127.0.0.1"], "max_image_bytes": MOST} | flags
    return MediaConnector(RenderSettings(model="any", **flags)).read(url, "image", time.monotonic() + seconds)


def test_an_allowed_host_is_read_through_its_redirects(host):
    assert read(f"{host.url}/to?/to?{host.url}/image") == CONTENT
    assert read(f"{host.url}/chunks") == b"abc"
    assert read(f"HTTP://LocalHost:{host.server_port}/é b%20c#d", allowed_media_domains=["LOCALHOST"]) == CONTENT
    assert host.seen[-1][0] == "/%C3%A9%20b%20c"


def test_no_host_is_allowed_by_default(host):
    with pytest.raises(BadMedia, match="--allowed-media-domains"):
        read(host.url, allowed_media_domains=[])
    assert not host.seen


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        "http://localhost:{port}/image",
        "http://127.0.0.1:{port}@localhost:{port}/image",
        "http://localhost:{port}\\@127.0.0.1:{port}/image",
        "http://localhost:{port}#@127.0.0.1:{port}/image",
        "http://user:secret@127.0.0.1:{port}/image",
        "//localhost:{port}/image",
        "file://{folder}/image",
    ],
)
def test_other_hosts_are_never_asked(host, tmp_path, form, redirected):
    (tmp_path / "image").write_bytes(CONTENT)
    url = form.format(port=host.server_port, folder=tmp_path)
    flags = {"allowed_local_media_path": tmp_path} if redirected else {}
    with pytest.raises(BadMedia, match="URL") as caught:
        read(f"{host.url}/to?{quote(url)}" if redirected else url, **flags)
    assert len(host.seen) == redirected
    assert not any(word in str(caught.value) for word in ("localhost", "127.", "secret", str(tmp_path)))


@pytest.mark.parametrize(
    ("route", "seconds", "words"),
    [
        ("/loop", 60, "more than 5 times"),
        ("/missing", 60, "answered 404"),
        ("/packed", 60, "Content-Encoding"),
        ("/endless", 60, "--max-image-bytes"),
        ("/slow-headers", 0.3, "too long"),
        ("/slow-body", 0.3, "too long"),
    ],
)
def test_a_fetch_is_bounded(host, route, seconds, words):
    with pytest.raises(BadMedia, match=words):
        read(host.url + route, seconds)


def test_the_environments_proxy_and_credentials_are_not_used(host, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret")
    for name, value in {"NETRC": tmp_path / "netrc", "http_proxy": host.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, str(value))
    read(f"{host.url}/image")
    ((path, headers),) = host.seen
    assert path == "/image"  # a proxy is sent the whole URL
    assert "Authorization" not in headers


def test_files_come_from_their_folder_alone(tmp_path):
    (folder := tmp_path / "images").mkdir()
    (outside := tmp_path / "images-private").write_bytes(CONTENT)
    (folder / "a b").write_bytes(CONTENT)
    (folder / "large").write_bytes(bytes(MOST + 1))
    (folder / "in").symlink_to("a b")
    (folder / "out").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    for name in ("a%20b", "in"):
        assert read(f"file://{folder}/{name}", allowed_local_media_path=folder) == CONTENT
    for name in ("out", "../images-private", "%2e%2e/images-private", "pipe", "", "missing", "%00"):
        with pytest.raises(BadMedia, match=r"^is not a readable file under --allowed-local-media-path$"):
            read(f"file://{folder}/{name}", allowed_local_media_path=folder)
    with pytest.raises(BadMedia, match="--max-image-bytes"):
        read(f"file://{folder}/large", allowed_local_media_path=folder)


def test_data_urls():
    assert read("DATA:image/png;name=a;base64,YW%0AJj\r\n") == b"abc"
    for url, words in [
        ("data:image/png,abc", "not of the form"),
        ("data:image/png;base64,a*bc", "base64 is not valid"),
        ("data:image/png;base64," + "AAAA" * MOST, "--max-image-bytes"),
        ("YWJj", "must be given as"),
    ]:
        with pytest.raises(BadMedia, match=words):
            read(url)
