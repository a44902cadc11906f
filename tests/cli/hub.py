"""A small Hub on loopback, which records what is downloaded."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ROUTE = re.compile(
    r"(/api/models)?/(?P<repo>[^/]+/[^/?]+)"
    r"(/(?P<kind>revision|tree|resolve)/(?P<revision>[^/?]+)(/(?P<file>[^?]+))?)?"
)


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        """Takes {id: {revision: {file name: bytes}}}. Ids that end in "gated" are.

        A file whose content is None is listed but not served.
        """
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories
        self.downloads = []
        self.lists_folders = True
        self.on_download = lambda name: None
        self.fault = lambda method, path: None
        """May answer a request with a status and headers."""
        self.branches = {}
        """Branches that have moved, each to another of the revisions."""
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if fault := self.server.fault(self.command, self.path):
            return self._reply(*fault)
        route = _ROUTE.match(self.path)
        revisions = route and self.server.repositories.get(route["repo"])
        if not revisions:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        asked = route["revision"] or "main"
        asked = self.server.branches.get(asked, asked)
        revision = next((name for name in revisions if asked in (name, commit_of(name))), None)
        if revision is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = revisions[revision], commit_of(revision)
        etags = {name: hashlib.sha1(data or b"").hexdigest() for name, data in files.items()}
        if route["kind"] == "resolve":
            if route["repo"].endswith("gated"):
                return self._reply(401, {"X-Error-Code": "GatedRepo"})
            name = route["file"]
            if files.get(name) is None:
                return self._reply(404, {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET":
                self.server.downloads.append(name)
                self.server.on_download(name)
            return self._reply(200, {"X-Repo-Commit": commit, "ETag": etags[name]}, files[name])
        if route["kind"] == "tree":
            if not self.server.lists_folders:
                return self._reply(404, {})
            body = [
                {"type": "file", "path": n, "size": len(data or b""), "oid": etags[n]}
                for n, data in files.items()
            ]
        else:
            body = {
                "id": route["repo"],
                "sha": commit,
                "siblings": [{"rfilename": n} for n in files],
            }
        return self._reply(200, {}, json.dumps(body).encode())

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
