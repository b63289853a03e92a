"""A mock Hugging Face hub on the loopback interface, with fault injection."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, home_directory):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.repositories = {}  # name -> {revision: (commit, directory)}
        self.requests = []  # (method, path)
        self.faults = {}  # file name -> a list of "truncate" or 429, one for each download
        self.api_fault = None  # an HTTP status (int), or a delay in seconds (float)
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home_directory),
            "HF_HUB_CACHE": str(home_directory / "hub"),
            "HF_HUB_DISABLE_XET": "1",
            # Inherited timeouts can exceed what a socket accepts.
            "HF_HUB_DOWNLOAD_TIMEOUT": "10",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }

    def publish(self, name, directory, revision="main", commit=None):
        commit = commit or hashlib.sha1(str(directory).encode()).hexdigest()
        entry = (commit, directory)
        self.repositories.setdefault(name, {}).update({revision: entry, commit: entry})

    def get_downloaded_files(self):
        """Return the file name of each download request, in order."""
        matches = (
            re.search(r"/resolve/[^/]+/(.*)", path)
            for method, path in self.requests
            if method == "GET"
        )
        return [match[1] for match in matches if match]


def format_mtime(path):
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).strftime("%FT%T.%fZ")


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if isinstance(fault := self.server.api_fault, int):
            return self.send_reply(fault)
        self.server.api_fault = None  # only the first response is delayed
        time.sleep(fault or 0)
        pattern = r"/(?:api/models/|(?:api/)?datasets/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, path)
        if not match or match[1] not in self.server.repositories:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, revision, filename = match.groups()
        if (revision or "main") not in self.server.repositories[name]:
            return self.send_reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, directory = self.server.repositories[name][revision or "main"]
        if action == "resolve":
            return self.send_file(directory, filename, commit)
        listing = [
            {
                "type": "file",
                "path": str(file_path.relative_to(directory)),
                "size": file_path.stat().st_size,
                "oid": "0",
                "lastCommit": {"id": "0", "title": "", "date": format_mtime(file_path)},
            }
            for file_path in directory.rglob("*")
            if file_path.is_file()
        ]
        return self.send_reply(
            200, json.dumps(listing if action == "tree" else {"id": name, "sha": commit}).encode()
        )

    do_HEAD = do_GET

    def send_file(self, directory, filename, commit):
        if not (directory / filename).is_file():
            return self.send_reply(
                404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        content = (directory / filename).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        faults = self.server.faults.get(filename) if self.command == "GET" else None
        fault = faults.pop(0) if faults else None
        if fault == 429:
            return self.send_reply(429, headers={"Retry-After": "0"})
        if range_match := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {range_match[1]}-{len(content) - 1}/{len(content)}"
            return self.send_reply(
                206, content[int(range_match[1]) :], headers, truncate=fault == "truncate"
            )
        return self.send_reply(200, content, headers, truncate=fault == "truncate")

    def send_reply(self, status, body=b"", headers=None, truncate=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if truncate else body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(home_directory):
    with MockHub(home_directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
