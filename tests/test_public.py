"""What a release promises: its names and arguments stay, and what was stored with it opens."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp4kit
from tests import public, releases


def each_stored(pattern):
    paths = sorted(releases.FOLDER.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: path.relative_to(releases.FOLDER).as_posix()
    )


def test_what_is_public_is_what_was_meant():
    listed = set((Path(__file__).parent / "data" / "public.txt").read_text().splitlines())
    present = set(public.promises())
    assert not listed - present, "programs rely on these"
    assert not present - listed, "these would be promised for good; if that is meant, add them to the list"


def test_this_version_has_stored_its_files():
    assert (releases.FOLDER / fp4kit.__version__).is_dir()


def assert_answers(folder, found):
    answers = load_file(folder / "answers.safetensors")
    assert found
    for name, answer in found.items():
        torch.testing.assert_close(answer, answers[name], rtol=1e-4, atol=1e-4)


@each_stored("*.pt")
def test_pickles_open(path):
    things = torch.load(path, weights_only=path.name == "tensors.pt")
    assert_answers(path.parent, {key: releases.answer_of(each) for key, each in things.items()})


@each_stored("state*.safetensors")
def test_state_dicts_load(path):
    torch.manual_seed(1)
    state, layers = load_file(path), releases.layers()
    modules = torch.nn.ModuleDict({name: layers[name] for name in {key.partition(".")[0] for key in state}})
    modules.load_state_dict(state)
    assert_answers(path.parent, {key: releases.answer_of(each) for key, each in modules.items()})


@each_stored("*/config.json")
def test_checkpoints_load(path):
    assert_answers(path.parents[1], {path.parent.name: releases.logits_of(path.parent)})
