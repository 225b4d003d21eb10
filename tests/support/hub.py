"""A stand-in for the Hugging Face Hub and its CDN, with one data set. It follows the Hub's documented replies."""

import hashlib
import json
import math
import re
import time
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.scripted import Scripted, ranged

NAME = "lab/set"
_IN_GIT = (".md", ".json", ".jsonl", ".txt", ".csv")
_API = re.compile(rf"/api/datasets/{NAME}(?:/(?P<question>revision|tree)/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?")
_FILE = re.compile(
    rf"/(?:datasets/{NAME}/resolve|(?P<cached>api/resolve-cache)/datasets/{NAME})/(?P<revision>[^/]+)/(?P<path>.*)"
)


class Hub:
    """Large files lie behind signed links to another origin, and small ones behind a redirect to the Hub's own."""

    def __init__(self):
        self.commits, self.revisions = {}, {}
        self.token, self.is_gated, self.page_size = None, False, 1000
        self.signature = 0
        """Changing it lets every link expire."""
        self.quota, self.window_seconds, self.refused = math.inf, 1, 0
        self._window_ends, self._used = 0, 0
        self.site, self.cdn = Scripted(self._limited), Scripted(self._from_cdn)
        self.options = {"endpoint": self.site.url, "token": False}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.site.__exit__()
        self.cdn.__exit__()

    def push(self, folder, revision="main"):
        paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def calls(self, word):
        return sum(f"/{word}/" in asked.target for asked in self.site.log)

    def _limited(self, asked):
        if time.monotonic() >= self._window_ends:
            self._window_ends, self._used = time.monotonic() + self.window_seconds, 0
        self._used += 1
        left, seconds = self.quota - self._used, int(self._window_ends - time.monotonic())
        limit = {"RateLimit": f'"api";r={max(left, 0)};t={seconds}'} if math.isfinite(left) else {}
        self.refused += left < 0
        status, headers, body = (429, {}, b"") if left < 0 else self._answer(asked)
        return status, headers | limit, body

    def _answer(self, asked):
        target = urlsplit(asked.target)
        about, file = _API.fullmatch(target.path), _FILE.fullmatch(target.path)
        is_known = self.token is None or asked.headers.get("authorization") == f"Bearer {self.token}"
        if not (about or file) or not (is_known or self.is_gated):
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        commit = self.revisions.get(unquote((about or file)["revision"] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        path = unquote((about or file)["path"] or "")
        if file and not is_known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file:
            return self._resolve(asked, commit, path, is_cached=bool(file["cached"]))
        if about["question"] == "tree":
            return self._tree(target, commit, path)
        return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()

    def _tree(self, target, commit, folder):
        fields, entries = parse_qs(target.query.lower()), {}
        for path, content in self.commits[commit].items():
            for above in list(Path(path).parents)[:-1]:
                entries[str(above)] = {"type": "directory", "oid": "0" * 40, "size": 0}
            entries[path] = {"type": "file", "oid": _oid(content), "size": len(content)}
        prefix, is_deep = f"{folder}/" if folder else "", fields.get("recursive") == ["true"]
        below = [path for path in entries if path.startswith(prefix) and (is_deep or "/" not in path[len(prefix) :])]
        if not below:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        start, headers = int(fields.get("cursor", [0])[0]), {}
        end = start + self.page_size
        if end < len(below):
            headers["Link"] = f'<{self.site.url}{target.path}?recursive={is_deep}&cursor={end}>; rel="next"'
        return 200, headers, json.dumps([entries[path] | {"path": path} for path in below[start:end]]).encode()

    def _resolve(self, asked, commit, path, is_cached):
        content = self.commits[commit].get(path)
        if content is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if is_cached:
            return ranged(asked, content, ETag=f'"{_oid(content)}"', X_Repo_Commit=commit)
        headers = {"X-Repo-Commit": commit}
        if path.endswith(_IN_GIT):
            return 307, headers | {"Location": f"/api/resolve-cache/datasets/{NAME}/{commit}/{quote(path)}"}, b""
        link = f"{self.cdn.url}/{commit}/{quote(path)}?{self._signed()}"
        return 302, headers | {"Location": link, "X-Linked-Size": len(content), "X-Linked-ETag": '"lfs"'}, b""

    def _signed(self):
        return f"response-content-disposition=inline%3B+filename*%3DUTF-8%27%27a&Signature=hush%2F{self.signature}"

    def _from_cdn(self, asked):
        target = urlsplit(asked.target)
        if target.query != self._signed():
            return 403, {}, b""
        _, commit, path = unquote(target.path).split("/", 2)
        return ranged(asked, self.commits[commit][path])


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
