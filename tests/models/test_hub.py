import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import torch

import models

CONFIG = json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}).encode()


def tensor_file(value):
    return safetensors.torch.save({"w": torch.tensor([value])})


# Repository -> revision -> files.
REPOSITORIES = {
    "our/net": {
        "main": {"config.json": CONFIG, "model.safetensors": tensor_file(1)},
        "v2": {"pytorch_model.bin": tensor_file(2)},
    },
    "our/empty": {"main": {}},
    "our/transformer": {"main": {"config.json": b'{"model_type": "a", "architectures": ["A"]}'}},
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        revisions = REPOSITORIES.get(repo, {})
        commits = {hashlib.sha1(key.encode()).hexdigest(): key for key in revisions}
        revision = commits.get(revision, revision)
        content = revisions.get(revision, {}).get(name)
        self.send_response(200 if content else 404)
        if revision in revisions:
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        if content:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        else:
            missing = "Entry" if revision in revisions else "Revision" if revisions else "Repo"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


def test_revisions_are_fetched_and_then_work_offline(local_hub, monkeypatch):
    for offline in (False, True):
        # What HF_HUB_OFFLINE leads to. Older clients read that variable only once.
        download = partial(huggingface_hub.hf_hub_download, local_files_only=offline)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        main, other = models.read_weights("hf:our/net"), models.read_weights("hf:our/net@v2")
        assert (main.state["w"].item(), main.arch) == (1, "resnet18")
        assert (other.state["w"].item(), other.arch) == (2, None)
    with pytest.raises(models.ModelError, match=r"not in the cache.*\n.*HF_HUB_OFFLINE"):
        models.read_weights("hf:our/empty")


def test_a_copied_snapshot_with_only_the_older_file_name_works_offline(tmp_path, monkeypatch):
    """Its cache has no record that model.safetensors is missing, since nobody asked for it."""
    repo, commit = tmp_path / "models--our--net", "a" * 40
    snapshot = repo / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_bytes(CONFIG)
    download = partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(models.ModelError, match=r"model\.safetensors of .* not in the cache"):
        models.read_weights("hf:our/net")
    (snapshot / "pytorch_model.bin").write_bytes(tensor_file(3))
    weights = models.read_weights("hf:our/net")
    assert (weights.state["w"].item(), weights.arch) == (3, "resnet18")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:our/typo", "does not exist"),
        ("hf:our/net@v3", "no revision v3"),
        ("hf:our/empty", "has neither model.safetensors nor"),
        ("hf:our/transformer", "transformers"),
        ("hf:https://a/b", "not the name of a repository"),
    ],
)
def test_repositories_that_cannot_serve(local_hub, source, message):
    with pytest.raises(models.ModelError, match=rf"{message}.*\.\n.+\.$"):
        models.read_weights(source)


@torch.no_grad()
def test_timms_published_resnet18():
    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "config.json")
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    weights = models.read_weights("hf:timm/resnet18.a1_in1k")
    assert (weights.arch, weights.stem, weights.classes) == ("resnet18", "large", None)
    assert weights.preprocessing == {
        "image_size": 224,
        "resize": 235,
        "interpolation": "bicubic",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    assert models.fit_weights(weights, "resnet18", ["small", "large"], 32) == ("large", 1000)
    pytest.importorskip("timm")
    through_timm = models.pretrained_weights("timm:resnet18.a1_in1k")
    assert through_timm.preprocessing == weights.preprocessing
    torch.testing.assert_close(through_timm.state, weights.state, rtol=0, atol=0)
