"""What a release promises: its names and arguments stay, and what was stored with it opens."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp4kit
from tests import public, releases

each_release = pytest.mark.parametrize(
    "folder", sorted(releases.FOLDER.iterdir()), ids=lambda path: path.name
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


@each_release
@pytest.mark.parametrize(("name", "weights_only"), [("tensors.pt", True), ("objects.pt", False)])
def test_pickles_open(folder, name, weights_only):
    things = torch.load(folder / name, weights_only=weights_only)
    assert_answers(folder, {key: releases.answer_of(each) for key, each in things.items()})


@each_release
def test_state_dicts_load(folder):
    torch.manual_seed(1)
    modules = torch.nn.ModuleDict(releases.layers())
    modules.load_state_dict(load_file(folder / "state.safetensors"))
    assert_answers(folder, {key: releases.answer_of(each) for key, each in modules.items()})


@each_release
@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt", "gpt-oss"])
def test_checkpoints_load(folder, dialect):
    assert_answers(folder, {dialect: releases.logits_of(folder / dialect)})
