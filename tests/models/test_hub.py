"""Hub names: against a stand-in for the hub's client, and for one real model."""

import fnmatch
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import fp4kit
from fp4kit import CheckpointError
from tests import tiny
from tests.drafts import Draft
from tests.models.test_commands import error_of, in_a_process, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_load import assert_loads

hub = pytest.importorskip("huggingface_hub")
NAME = "owner/model"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The repository's folder, and the snapshot that downloads go to."""
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshots" / "c0ffee"
    snapshot.mkdir(parents=True)

    def files(name, revision):
        if name != NAME or revision not in (None, "v1", "c0ffee"):
            raise OSError(f"404\nNo {name} at {revision}")
        return os.listdir(remote)

    def download(name, revision, allow_patterns):
        for file in files(name, revision):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                shutil.copy(remote / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(hub, "list_repo_files", files)
    monkeypatch.setattr(hub, "snapshot_download", download)
    header = hub.parse_local_safetensors_file_metadata
    monkeypatch.setattr(
        hub, "parse_safetensors_file_metadata", lambda _, file, revision: header(remote / file)
    )
    return remote, snapshot


@pytest.mark.parametrize("shards", [1, 2])
def test_only_the_models_files_are_downloaded(served, shards):
    (remote, snapshot), draft = served, Draft.of()
    tiny.tokenizer().save_pretrained(draft.write(remote, shards))
    wanted = set(os.listdir(remote))
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        (remote / name).write_bytes(b"junk")
    model = assert_loads(NAME, draft.reference(), revision="v1")
    assert (set(os.listdir(snapshot)), model.name_or_path) == (wanted, NAME)
    fp4kit.save_model(model, "out")
    assert Path("out/tokenizer.json").exists()


def test_inspecting_and_refusing_download_no_weights(served):
    remote, snapshot = served
    Draft.of().write(remote, 2)
    assert json.loads(run("inspect", NAME, "--json").stdout)["storage"]["nvfp4"]["tensors"] == 14
    assert "already quantised" in error_of("quantize", NAME, "out")
    assert not list(snapshot.glob("*.safetensors"))


def test_a_name_that_the_hub_lacks(served):
    with pytest.raises(CheckpointError, match=r"owner/other: is no file or folder.*404 No owner/other"):
        fp4kit.load_model("owner/other")


def test_weights_that_were_never_cached_are_blamed_on_the_hub(served, monkeypatch):
    def unreachable(*args, **kwargs):
        raise OSError("Cannot reach it")

    Draft.of().write(served[0])
    monkeypatch.setattr(hub, "list_repo_files", unreachable)
    assert "the hub did not supply it: Cannot reach it" in error_of("inspect", NAME)


def test_the_cache_serves_offline_with_nothing_else_imported(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "c0ffee00" * 5
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    Draft.of().write(repository / "snapshots" / commit, 2)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = in_a_process("", "inspect", NAME, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["formats"] == ["nvfp4"]


@pytest.mark.skipif(not os.environ.get("FP4KIT_USE_HUB"), reason="FP4KIT_USE_HUB is not set")
def test_the_readmes_commands():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    quantize, generate = (
        shlex.split(line, True) for line in re.findall(r"^fp4kit ([qg].*)", readme, re.M)[:2]
    )
    try:
        hub.list_repo_files(quantize[1], revision=hub.model_info(quantize[1]).sha)
    except hub.errors.HfHubHTTPError as error:
        pytest.skip(f"the hub does not serve {quantize[1]}: HTTP {error.response.status_code}")
    assert "nvfp4" in run(*quantize).stdout
    assert "Paris" in run(*generate, "--max-new-tokens", 8).stdout
