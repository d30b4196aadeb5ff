"""The tuning file: what `linear` makes of it, and writing it. The GPU is described, not present."""

import dataclasses
import json
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

import fp4kit
from fp4kit.core import environment
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import MXFP4, NVFP4
from fp4kit.core.packed import ExactDtype
from fp4kit.dispatch import gemm, tuning
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.problem import GemmProblem
from tests.conftest import described, forget_tuning
from tests.kernels.compiler import GPUS

H100 = GPUS["sm_90"]
PROBLEM = GemmProblem(NVFP4, torch.bfloat16, 64, 4096, 4096)
DEFAULT, *_, OTHER = heuristics.tuning_candidates(PROBLEM, H100)
VERSION_1 = Path(__file__).parent / "data" / "tuning-v1.json"


def save(config=OTHER, problem=PROBLEM):
    entries = {tuning.entry_name(problem): {"settings": tuning.serialize_config(config)}}
    return tuning.update(tuning.path(), tuning.section_name(H100), entries)


def explain(problem=PROBLEM, info=H100):
    pytest.importorskip("triton")
    backend = described("fragment", torch.device("cuda", 0), info)
    return gemm.plan(
        backend, *problem._replace(layout=backend.layout, exact_dtype=ExactDtype.FP16)
    ).explanation


@pytest.fixture
def file(cache_folder):
    cache_folder.mkdir()
    return tuning.path()


def test_without_a_file_nothing_is_said_or_written(cache_folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp4kit.SlowPathWarning)
        assert explain().kernel == str(DEFAULT)
    assert not cache_folder.exists()


def test_an_entry_serves_its_own_gemm_gpu_and_versions_alone(monkeypatch):
    save()
    assert (explain().kernel, "tuning file" in explain().reason) == (str(OTHER), True)
    assert explain(PROBLEM._replace(m=63)) == explain()
    for change in (
        {"m": 62},
        {"m": 65},
        {"n": 4080},
        {"k": 2048},
        {"format": MXFP4},
        {"dtype": torch.float16},
    ):
        assert "tuning file" not in explain(PROBLEM._replace(**change)).reason
    for change in ({"name": "H200"}, {"num_sms": 114}):
        assert "tuning file" not in explain(info=dataclasses.replace(H100, **change)).reason
    versions = environment.versions()
    for name in versions:
        monkeypatch.setattr(environment, "versions", lambda name=name: versions | {name: "99"})
        forget_tuning()
        assert explain().kernel == str(DEFAULT)


def test_an_entry_in_the_middle_of_a_range_serves_its_own_m_and_no_larger():
    problem = PROBLEM._replace(m=1000)
    save(heuristics.tuning_candidates(problem, H100)[-1], problem)
    served = [m for m in range(900, 1100) if "tuning file" in explain(problem._replace(m=m)).reason]
    assert served == list(range(993, 1001))


@pytest.mark.parametrize("m", [16, 1024])
@pytest.mark.parametrize("fp8_time", [5, 50, None, "5", float("nan"), -1, 10**400], ids=lambda v: str(v)[:5])
def test_auto_goes_by_the_tuned_times_if_it_has_both(m, fp8_time):
    plain = PROBLEM._replace(m=m)
    sixteen, fp8 = (heuristics.tuning_candidates(each, H100)[-1] for each in (plain, plain.as_w4a8()))
    entries = {
        tuning.entry_name(problem): {"settings": tuning.serialize_config(config), "microseconds": time}
        for problem, config, time in ((plain, sixteen, 20.0), (plain.as_w4a8(), fp8, fp8_time))
    }
    tuning.update(tuning.path(), tuning.section_name(H100), entries)
    is_fp8 = {5: True, 50: False}.get(fp8_time, m == 1024)
    kernel = explain(plain._replace(act_quant=ActQuant("auto"))).kernel
    assert kernel == (f"quantise x to fp8, then {fp8}" if is_fp8 else str(sixteen))


def test_version_1_stays_readable(file, monkeypatch):
    file.write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(
        environment, "versions", lambda: {"fp4kit": "0.1.0", "torch": "2.11.0", "triton": "3.6.0"}
    )
    assert tuning.tuned_config(PROBLEM, H100).cluster_size == 2
    assert tuning.tuned_config(GemmProblem(MXFP4, torch.float16, 1, 4096, 4096), H100).tile.block_n == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(file, encoding):
    save()
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert explain().kernel == str(OTHER)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not JSON"),
        (b'{"version": 1, "cards": {"H1', "is not JSON"),
        (b"\xff\x00\xfe\x80\x81", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "no version"),
        (b'{"version": true, "cards": {}}', "whole number, but True"),
        (b'{"version": 1}', 'no "cards"'),
        (b'{"version": 1, "cards": {"H100": {"nvfp4": 3}}}', 'no "cards"'),
        (b" " * (tuning.MAX_BYTES + 1), "at most 16777216"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_ignored_with_one_warning_and_kept(file, content, cause):
    file.write_bytes(content)
    with pytest.warns(fp4kit.SlowPathWarning, match=f"ignoring the tuning file: .*{cause}") as caught:
        assert [explain().kernel, explain(PROBLEM._replace(m=63)).backend] == [str(DEFAULT), "fragment"]
    assert len(caught) == 1

    assert save().read_bytes() == content
    forget_tuning()
    assert explain().kernel == str(OTHER)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_text('{"version": 2, "cards": []}'), "has version 2"),
        (Path.mkdir, "not an ordinary file"),
        (os.mkfifo, "not an ordinary file"),
    ],
    ids=["newer", "folder", "pipe"],
)
def test_what_is_not_ours_to_replace_is_ignored_and_left_alone(file, make, cause):
    make(file)
    before = file.stat()
    with pytest.warns(fp4kit.SlowPathWarning, match=cause):
        assert explain().kernel == str(DEFAULT)
    with pytest.raises(ValueError, match=cause):
        save()
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    "change", [{"blocks": 1}, {"cluster": 0}, {"tile": None}, {"kernel": "other"}], ids=str
)
def test_configs_that_no_kernel_has_never_reach_a_launch(file, change):
    save(DEFAULT)
    content = json.loads(file.read_text())
    content["cards"][tuning.section_name(H100)][tuning.entry_name(PROBLEM)]["settings"] |= change
    file.write_text(json.dumps(content))
    with pytest.warns(fp4kit.SlowPathWarning, match="the entry 'nvfp4 bfloat16 64,4096,4096'"):
        assert "tuning file" not in explain().reason


def test_saving_keeps_other_gpus_and_a_link(file, tmp_path):
    shared = tmp_path / "shared.json"
    shared.write_bytes(VERSION_1.read_bytes())
    file.symlink_to(shared)
    before = tuning.read(file)
    tuning.update(file, "another card", {"a product": {}})
    assert tuning.read(shared) == before | {"another card": {"a product": {}}}


def write_many(file, writer):
    for index in range(40):
        tuning.update(file, "card", {f"{writer} {index}": {}})
        assert f"{writer} {index}" in tuning.read(file)["card"]


@pytest.mark.slow
def test_processes_that_write_at_once_lose_nothing(cache_folder):
    file = tuning.path()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(write_many, [file] * 4, "abcd"))
    assert len(tuning.read(file)["card"]) == 160
    assert {path.name for path in cache_folder.iterdir()} <= {"tuning.json", "tuning.json.lock"}


def test_where_the_file_is(monkeypatch, tmp_path):
    monkeypatch.delenv("FP4KIT_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning.path() == tmp_path / ".cache/fp4kit/tuning.json"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert tuning.path() == Path("/xdg/fp4kit/tuning.json")
    monkeypatch.setenv("FP4KIT_CACHE_DIR", "~/mine")
    assert tuning.path() == tmp_path / "mine/tuning.json"
