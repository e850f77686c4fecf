"""Fetching models from a mirror of the hub."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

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


def test_a_mirror_that_lists_another_commit_than_it_serves_fills_the_cache(tmp_path):
    program = "from megatron_lite.utils.hub import resolve_folder; print(resolve_folder('a/model', ['*'], '--load'))"
    with HTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "NO_PROXY": "127.0.0.1"}
        for offline in ("0", "1"):
            environment = os.environ | settings | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": offline}
            folder = Path(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip())
            assert folder.name == SERVED and sorted(os.listdir(folder)) == list(FILES)
        mirror.shutdown()
