"""The `fp4kit` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import fp4kit
from fp4kit.bench import cases, experts
from fp4kit.cli import app

pytestmark = pytest.mark.usefixtures("clean_memory")
SMALL = ("bench", "--shape", "3,40,64")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*args, status=0):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_info_as_a_module():
    text = subprocess.run(
        [sys.executable, "-m", "fp4kit", "info", "--device", "cpu"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    facts = dict(line.strip().split(maxsplit=1) for line in text.splitlines() if line[0] != " ")
    assert (facts["backend"], facts["torch"], facts["fp4kit"]) == (
        "cpu",
        torch.__version__,
        fp4kit.__version__,
    )
    assert facts["why"]


def test_the_version_and_the_list_of_commands():
    assert run("--version").stdout == f"fp4kit {fp4kit.__version__}\n"
    listed = run("--help").stdout.split("Commands:")[1].strip().splitlines()
    assert len(listed) == len(app.registered_commands)
    assert not [line for line in listed if line.endswith("...")]


def test_the_table(device):
    result = run(*SMALL, "--device", str(device))
    assert sum(line.split()[1:4] == ["3", "40", "64"] for line in result.stdout.splitlines()) == 2
    assert "2/2" in result.stderr


@pytest.mark.parametrize(
    "activations",
    [(), ("--activations", "auto"), ("--activations", "nvfp4"), ("--activations", "fp8", "--rotation", "32")],
)
def test_json_on_standard_output(device, activations):
    document = json.loads(
        run(*SMALL, "--json", "--format", "nvfp4", "--device", str(device), *activations).stdout
    )
    (row,) = document["results"]
    assert (row["m"], row["n"], row["k"], row["format"], row["correct"]) == (3, 40, 64, "nvfp4", True)
    assert row["speedup"] == pytest.approx(row["dense_us"] / row["time_us"])
    assert 0 < row["error"] < 3e-3 < 0.05 < row["quantisation_error"] < 0.2
    assert row["weight_bytes"] < row["dense_bytes"] / 2


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_residual_suite(device, dtype):
    args = *SMALL, "--suite", "residual", "--device", str(device), "--dtype", dtype
    (row,) = json.loads(run(*args, "--json").stdout)["results"]
    assert (row["format"], row["correct"]) == ("nvfp4+fp8", True)
    assert row["quantisation_error"] < 0.005
    assert "nvfp4+fp8" in run(*args).stdout


def test_the_matmul_suite(device, monkeypatch):
    args = *SMALL, "--suite", "matmul", "--device", str(device)
    (row,) = json.loads(run(*args, "--json").stdout)["results"]
    assert (row["m"], row["n"], row["k"], row["correct"]) == (3, 40, 64, True)
    assert row["speedup"] == pytest.approx(row["torch_us"] / row["time_us"])
    assert row["kernel"] in run(*args).stdout
    monkeypatch.setattr(fp4kit.extras, "matmul", lambda a, b: a @ b * 1.01)
    assert "1 of 1 results are wrong" in run(*args, status=1).stderr


@pytest.mark.parametrize("activations", [(), ("--activations", "fp8")], ids=str)
def test_the_experts_suite(device, monkeypatch, activations):
    monkeypatch.setitem(experts.LAYERS, "cuda", experts.LAYERS["cpu"])
    args = "bench", "--suite", "experts", "--format", "nvfp4", "--device", str(device), *activations
    assert "small" in run(*args, "--json", "out.json").stdout
    results = json.loads(Path("out.json").read_text())["results"]
    assert [each["tokens"] for each in results] == list(experts.TOKENS[device.type])
    assert all(each["correct"] and each["speedup"] == each["dense_us"] / each["time_us"] for each in results)
    monkeypatch.setattr(
        experts, "grouped_linear", lambda x, w, offsets, **_: fp4kit.grouped_linear(x, w, offsets // 2)
    )
    assert "results are wrong" in run(*args, status=1).stderr


def test_w4a8_is_checked_against_the_rounded_weight(fragment_gpu):
    args = "bench", "--shape", "600,4096,4096", "--activations", "auto", "--json"
    for row in json.loads(run(*args).stdout)["results"]:
        assert row["correct"]
        assert ("FP8" in row["kernel"]) == (torch.cuda.get_device_capability() >= (8, 9))


def test_the_l2_suite(device):
    text = run("bench", "--suite", "l2", "--device", str(device), "--json", "out.json").stdout
    with open("out.json") as file:
        rows = json.load(file)["results"]
    assert {row["access"] for row in rows} == {"gather", "scan"}
    assert all(row["pinned_us"] > 0 and row["correct"] for row in rows)
    assert (rows[0]["pinned_bytes"] > 0) == (device.type == "cuda") == ("only an NVIDIA" not in text)


def test_a_wrong_result_fails_the_run(monkeypatch):
    monkeypatch.setattr(
        "fp4kit.bench.measure.linear", lambda *args, **kwargs: fp4kit.linear(*args, **kwargs) * 1.01
    )
    assert "2 of 2 results are wrong" in run(*SMALL, status=1).stderr


def test_files_are_replaced_only_when_asked(tmp_path):
    run(*SMALL, "--json", "out.json", "--plot")
    assert (tmp_path / "fp4kit-bench.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "out.json").write_text("mine")
    assert "out.json exists" in run(*SMALL, "--json", "out.json", status=2).stderr
    assert (tmp_path / "out.json").read_text() == "mine"
    run(*SMALL, "--json", "out.json", "--overwrite")
    assert len(json.loads((tmp_path / "out.json").read_text())["results"]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fp4kit-bench.png", "out.json"]


def test_a_chart_names_its_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plot] extra" in run(*SMALL, "--plot", status=2).stderr


def test_a_real_files_matrices():
    hostile = "[bold]a[/x]\x1b[2J"
    tensors = {
        hostile: torch.randn(8, 64),
        "b": torch.randn(8, 64).half(),
        "c": torch.randn(5, 32).bfloat16(),
    }
    others = {
        "norm": torch.ones(64),
        "ragged": torch.ones(4, 50),
        "ids": torch.ones(4, 64, dtype=torch.int32),
    }
    save_file(tensors | others, "model.safetensors")
    args = ("bench", "--weights", "model.safetensors", "--format", "mxfp4", "-m", "2")
    assert "[bold]a[/x]\\x1b[2J" in run(*args).stdout
    result = run(*args, "--limit", "2", "--json")
    assert [row["name"] for row in json.loads(result.stdout)["results"]] == [hostile, "c"]
    assert "2 of 3 matrices" in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--shape 1,2", "got '1,2'"),
        ("--shapes [/red]", "got '[/red]'"),
        ("--shape 0,8,32", "at least 1, got M, N, K = 0, 8, 32"),
        ("--shape 1,8,48", "block size 32, got K = 48"),
        ("--shape 1,999999,999999", "at most 2^31 elements"),
        ("--format int4", "--format must be 'mxfp4' or 'nvfp4', got 'int4'"),
        ("--activations int4", "got 'int4'"),
        ("--rotation 7", "got 7"),
        ("--suite gemm", "fp4, model, experts, residual, matmul, l2, got 'gemm'"),
        ("--suite residual --format nvfp4", "--format does not go with --suite residual"),
        ("--suite residual --shape 1,8,24", "block size 16, got K = 24"),
        ("--suite matmul --plot", "--plot does not go with --suite matmul"),
        ("--suite experts --dtype fp16", "--dtype does not go with --suite experts"),
        ("--suite experts --activations int4", "got 'int4'"),
        ("--suite l2 --shapes quick", "--shapes does not go with --suite l2"),
        ("--dtype int8", "got 'int8'"),
        ("--device tpu", "got 'tpu'"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--rows 4", "--rows goes with --weights"),
        ("--weights missing", "missing is not a file"),
        ("--weights junk", "junk cannot be read as safetensors"),
        ("--weights vectors", "none of the 1 tensors in vectors"),
        ("--weights nan", "w has values that are not finite"),
        ("--weights nan --shapes all", "not both"),
        ("--json nowhere/out.json", "folder nowhere does not exist"),
        ("--json . --overwrite", "is a folder"),
        ("--plot chart.doc", "got chart.doc"),
        ("--plot a.png --json a.png", "both name a.png"),
    ],
)
def test_bad_arguments(tmp_path, args, message):
    (tmp_path / "junk").write_text("not tensors at all")
    save_file({"v": torch.ones(64)}, "vectors")
    save_file({"w": torch.full((4, 64), torch.nan)}, "nan")
    assert message in run("bench", *args.split(), status=2).stderr


def test_the_full_set_has_every_group():
    groups = [case.group for case in cases.named("all", torch.device("cpu"))]
    assert {group: groups.count(group) for group in groups} == {
        "contest": 6,
        **{f"M = {m}": 4 for m in (1, 16, 64, 256, 4096)},
    }
