"""Which token reaches the Hub, and when a refusal shows. The real client talks to a small Hub on loopback."""

import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers.launch import contents, script

pytestmark = pytest.mark.cpu
WRITER, READER = "hf_mayWrite", "hf_mayOnlyRead"


class Hub(BaseHTTPRequestHandler):
    """It has one repository, me/mine, with one branch. Anyone may read it."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        may_write = self.headers.get("Authorization") == f"Bearer {WRITER}"
        path, status, reply = self.path.partition("?")[0], 200, {}
        if "/revision/" in path and not path.endswith("/main"):
            status = 404
        elif path in ("/api/models/me/mine", "/api/models/me/mine/revision/main"):
            reply = {"id": "me/mine", "sha": "a" * 40}
        elif "/tree/" in path:
            reply = [{"type": "file", "path": name, "size": 1, "oid": "c" * 40} for name in self.server.files]
        elif not may_write:
            status = 403
        elif path == "/api/repos/create":
            status, reply = 409, {"url": f"{self.server.address}/me/mine"}
        elif "/preupload/" in path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [{"path": file["path"], **how} for file in json.loads(body)["files"]]}
        elif "/commit/" in path:
            for change in map(json.loads, body.splitlines()[1:]):
                others = self.server.files - {change["value"]["path"]}
                self.server.files = (
                    others if change["key"] == "deletedFile" else {*others, change["value"]["path"]}
                )
            reply = {"commitUrl": f"{self.server.address}/me/mine/commit/{'b' * 40}", "commitOid": "b" * 40}
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.files = f"http://127.0.0.1:{server.server_port}", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def talk_to(address):
    from huggingface_hub import constants
    from transformers.utils.hub import hf_api

    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    constants.ENDPOINT = hf_api().endpoint = address
    constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET = False, True
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = constants.HF_HUB_DISABLE_TELEMETRY = True


@pytest.fixture
def push(flags, hub, tmp_path):
    command = f"{flags('glue')} --do_train --max_steps 2 --push_to_hub --hub_model_id me/mine"
    return lambda extra: script(
        "glue", f"{command} {extra} --output_dir {tmp_path}", 2, before=partial(talk_to, hub.address)
    )


@pytest.mark.parametrize("tokens", [f"--token {WRITER}", f"--token {READER} --hub_token {WRITER}"])
def test_the_token_reaches_the_upload_and_no_file(push, hub, tmp_path, tokens):
    log = push(tokens).ok().log
    assert {"model.safetensors", "README.md"} <= set(hub.files)
    assert WRITER not in log and not any(WRITER.encode() in data for data in contents(tmp_path).values())


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (f"--hub_token {READER}", "cannot write to me/mine"),
        (f"--hub_token {WRITER} --hub_revision next", "has no branch next"),
    ],
)
def test_what_would_stop_the_upload_is_refused_before_training(push, tmp_path, extra, words):
    log = push(extra).refused(words).log
    assert READER not in log and not list(tmp_path.glob("checkpoint-*"))


def test_a_second_push_removes_the_first_models_files(push, hub):
    hub.files |= {"notes.txt"}
    push(f"--token {WRITER} --use_peft").ok()
    assert "adapter_config.json" in hub.files
    push(f"--token {WRITER} --overwrite_output_dir").ok()
    assert {"model.safetensors", "notes.txt"} <= hub.files and not any(
        "adapter" in name for name in hub.files
    )
