"""A Hugging Face Hub on loopback, for the real client to talk to."""

import hashlib
import io
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_REPO = r"((?:datasets/)?[^/]+/[^/]+)"


class LoopbackHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> name -> bytes, or the Path of a file too large to hold
        self.licenses = {}
        self.ignores_ranges = False
        self.bytes_sent = 0
        self.parts = []  # the first byte of each range with an end
        self.part_limit = None  # A range that starts beyond this is refused.
        self.part_barrier = None  # Each range waits here.
        self.gated = set()
        self.claimed_size = None
        self.corrupt = False
        self.hash = hashlib.sha256  # of a file's content, for its ETag
        self.cut_after = None  # bytes of the next download
        self.stall = False  # at the cut, in place of hanging up
        self.closing = threading.Event()
        self.requests = 0
        self.faults = {}  # "listing", "HEAD" or "GET" -> (status, body)
        self.heals = False  # after the next fault
        self.downloads = []  # (name, first byte)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        listing = re.fullmatch(rf"/api/(?:models/)?{_REPO}(?:/revision/.+)?", path)
        file = re.fullmatch(rf"/{_REPO}/resolve/[^/]+/(.+)", path)
        repo = (listing or file or [None, None])[1]
        if repo and (fault := hub.faults.get("listing" if listing else self.command)):
            hub.faults = {} if hub.heals else hub.faults
            self._answer(fault[0], {"Retry-After": 0}, fault[1])
        elif repo not in hub.repos:
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif listing:
            self._send_listing(repo)
        elif repo in hub.gated and self.headers.get("Authorization") != "Bearer hf_allowed":
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(file[2], hub.repos[repo][file[2]])

    do_HEAD = do_GET  # noqa: N815

    def _send_listing(self, repo):
        hub, with_sizes = self.server, "blobs=true" in self.path.lower()
        siblings = [
            {"rfilename": name} | ({"size": _size(content)} if with_sizes else {})
            for name, content in hub.repos[repo].items()
        ]
        card = {"cardData": {"license": hub.licenses[repo]}} if repo in hub.licenses else {}
        listing = {"id": repo, "sha": COMMIT, "siblings": siblings} | card
        self._answer(200, {}, json.dumps(listing).encode())

    def _send_file(self, name, content):
        hub = self.server
        digest = hub.hash(name.encode() if isinstance(content, Path) else content)
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digest.hexdigest()}"'}
        if self.command == "HEAD":
            return self._answer(200, headers, length=hub.claimed_size or _size(content))
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send_part(content, int(part[1]), int(part[2]), headers)
        wanted = "0" if hub.ignores_ranges else self.headers.get("Range", "0")
        start = int(re.search(r"\d+", wanted)[0])
        hub.downloads.append((name, start))
        body = content[start:-1] + bytes([content[-1] ^ hub.corrupt])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        cut, hub.cut_after = hub.cut_after, None
        self._answer(206 if start else 200, headers, body[:cut], length=len(body))
        if cut and hub.stall:
            hub.closing.wait(60)
        return None

    def _send_part(self, content, first, last, headers):
        hub = self.server
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            if hub.ignores_ranges:
                self._answer(200, headers, length=_size(content))
                shutil.copyfileobj(file, self.wfile)  # until the client hangs up
                return
            if hub.part_limit is not None and first > hub.part_limit:
                self._answer(503, {})
                return
            hub.parts.append(first)
            if hub.part_barrier:
                hub.part_barrier.wait(20)
            file.seek(first)
            body = file.read(last + 1 - first)
        hub.bytes_sent += len(body)
        self._answer(206, headers | {"Content-Range": f"bytes {first}-{last}/*"}, body)

    def _answer(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
