"""Weights that live in a pull request, as those of OpenAI's CLIP do, against a mock hub."""

import json
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, file_download, hf_api

from ggl.classifiers import backbones

NAME, MAIN, REQUEST = "mock/clip", "1" * 40, "2" * 40
DATE = "2025-01-01T00:00:00.000Z"
DISCUSSION = {"title": "Adding `safetensors` variant of this model", "status": "open", "num": 7}
DISCUSSION |= {"author": {"name": "SFconvertbot"}, "isPullRequest": True, "createdAt": DATE}
DISCUSSION |= {"repo": {"name": NAME, "type": "model"}}


def api_answer(path, files):
    if "/commits/" in path:
        ids = [MAIN] if path.endswith("main") else [REQUEST, MAIN]
        return [{"id": i, "authors": [], "date": DATE, "title": "", "message": ""} for i in ids]
    if path.endswith("/discussions"):
        return {"count": 1, "start": 0, "discussions": [DISCUSSION]}
    if "/tree/" in path:
        return [
            {"type": "file", "path": name, "size": len(body), "oid": sha1(body).hexdigest()}
            for name, body in files.items()
        ]
    siblings = [{"rfilename": name} for name in files]
    return {"id": NAME, "sha": MAIN, "private": False, "siblings": siblings}


@pytest.fixture
def hub(clip, monkeypatch):
    requested = {path.name: path.read_bytes() for path in clip.iterdir()}
    on_main = {name: body for name, body in requested.items() if name != "model.safetensors"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            is_request = "refs/pr/7" in path or REQUEST in path
            files = requested if is_request else on_main
            body = files.get(Path(path).name)
            if path.startswith("/api/"):
                body = json.dumps(api_answer(path, files)).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", REQUEST if is_request else MAIN)
            self.send_header("Content-Length", str(len(body or b"")))
            if body:
                self.send_header("ETag", sha1(body).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if body and self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        # Its default comes from the environment, where a mirror's is too long for a socket.
        metadata = partial(file_download.get_hf_file_metadata, timeout=10)
        monkeypatch.setattr(file_download, "get_hf_file_metadata", metadata)
        conversion = import_module("transformers.safetensors_conversion")
        monkeypatch.setattr(conversion, "spawn_conversion", None)  # it would call a real host
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_declared", [True, False])
def test_they_load_offline_after_one_download(hub, clip, is_declared, monkeypatch):
    local, online = (backbones.clip(name, ["crab"])[1]["weight"] for name in (str(clip), NAME))
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_declared)
    offline = backbones.clip(NAME, ["crab"])[1]["weight"]
    assert torch.equal(online, local) and torch.equal(offline, local)
