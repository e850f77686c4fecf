"""Finding a hub model in the cache, at a mirror, and when the hub does not answer."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from megatron_lite.utils.errors import UserError
from megatron_lite.utils.hub import resolve_folder

SERVED, LISTED = "a" * 40, "b" * 40
FILES = ("config.json", "tokenizer.json")


class Mirror(BaseHTTPRequestHandler):
    """Says that `main` is one commit, and has the files of another."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if f"/tree/{SERVED}" in path:
            body = [{"type": "file", "path": name, "size": 2, "oid": "c" * 40} for name in FILES]
        elif path.startswith("/api/"):
            commit = SERVED if SERVED in path else LISTED
            body = {"id": "a/model", "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
        else:
            body = {}
        content = json.dumps(body).encode()
        self.send_response(404 if LISTED in path else 200)
        self.send_header("X-Repo-Commit", SERVED)
        self.send_header("ETag", "c" * 40)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()


def write_snapshot(model, revision, commit):
    (model / "snapshots" / commit).mkdir(parents=True)
    (model / "refs").mkdir(exist_ok=True)
    (model / "refs" / revision).write_text(commit)


def resolve_from(port, cache, *names, **settings):
    """Prints each model's folder from a new process, as the hub's client reads its settings on import."""
    program = "from megatron_lite.utils.hub import resolve_folder\n"
    program += f"for name in {names}: print(resolve_folder(name, ['*'], '--load'))"
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1", "HF_HUB_CACHE": str(cache)}
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | hub | settings, capture_output=True, text=True, timeout=120
    )


def test_a_hub_revision_is_pinned_and_a_folder_does_not_hide_its_owner(tmp_path, monkeypatch):
    model = tmp_path / "cache" / "models--owner--model"
    write_snapshot(model, "main", "a" * 40)
    write_snapshot(model, "old", "b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(model.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    assert resolve_folder("owner/model", ["*"], "--load").name == "a" * 40
    assert resolve_folder("owner/model@old", ["*"], "--load").name == "b" * 40
    with pytest.raises(UserError, match="owner/model@new"):
        resolve_folder("owner/model@new", ["*"], "--load")


def test_a_hub_that_never_answers_leaves_the_cache(tmp_path):
    model = tmp_path / "models--a--cached"
    write_snapshot(model, "main", "0" * 40)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        done = resolve_from(port, tmp_path, "a/cached", "a/other", HF_HUB_ETAG_TIMEOUT="1", HF_HUB_OFFLINE="0")
    assert done.stdout.startswith(str(model)) and "the hub does not answer" in done.stderr


def test_a_mirror_that_lists_another_commit_than_it_serves_fills_the_cache(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        for offline in ("0", "1"):
            done = resolve_from(mirror.server_port, tmp_path, "a/model", HF_HUB_OFFLINE=offline)
            assert done.returncode == 0, done.stderr
            folder = Path(done.stdout.strip())
            assert folder.name == SERVED and sorted(os.listdir(folder)) == list(FILES)
        mirror.shutdown()
