"""`fp4kit tune`. Without a GPU, the CPU kernel stands in for each candidate's launch."""

import itertools
import json
import time

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import fp4kit
from fp4kit import reference
from fp4kit.bench import trials
from fp4kit.cli import app
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import NVFP4
from fp4kit.dispatch import tuning
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import WgmmaConfig
from fp4kit.kernels.problem import DeviceInfo, GemmProblem
from tests.conftest import CPU, described, forget_tuning
from tests.kernels.compiler import GPUS
from tests.oracles import assert_gemm, values_of
from tests.samples import rows, weight

pytestmark = pytest.mark.usefixtures("clean_memory")
H100 = GPUS["sm_90"]
PROBLEM = GemmProblem(NVFP4, torch.bfloat16, 3, 40, 64)
ONE = ("--shape", "3,40,64", "--format", "nvfp4", "--device", "cpu")


def tune(*args, status=0):
    result = CliRunner().invoke(app, ["tune", *args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def slow(*args):
    time.sleep(0.01)
    torch_tiles.linear(*args)


@pytest.fixture
def launchers(monkeypatch):
    """What each of six candidates runs, for a test to change. The first is the default."""
    candidates = dict.fromkeys(heuristics.tuning_candidates(PROBLEM, H100)[:6], torch_tiles.linear)
    backend = described("fragment", CPU, H100)
    monkeypatch.setattr("fp4kit.dispatch.get_backend", lambda device: backend)
    monkeypatch.setattr(heuristics, "tuning_candidates", lambda problem, info: list(candidates))
    monkeypatch.setattr(trials, "compile_all", lambda *args: [(1, 1)])
    monkeypatch.setattr(trials, "launcher_for", lambda config, problem, info: candidates[config])
    return candidates


def test_the_fastest_of_those_that_are_right_is_saved(launchers):
    default, one_wrong, unwritten, unsteady, broken, good = launchers
    calls = itertools.count()

    def with_one_wrong(*args):
        torch_tiles.linear(*args)
        args[-1][-1, -1] += 0.01

    def changing(*args):
        torch_tiles.linear(*args)
        args[-1][0, 0] += next(calls) > 0

    launchers[default], launchers[one_wrong], launchers[unsteady] = slow, with_one_wrong, changing
    launchers[unwritten], launchers[broken] = lambda *args: None, lambda *args: 1 / 0
    [result] = json.loads(tune(*ONE, "--json").stdout)["results"]
    assert result["rejected"] == {
        str(one_wrong): "1 of 120 outputs are wrong",
        str(unwritten): "120 of 120 outputs are wrong",
        str(unsteady): "the result changes from call to call",
        str(broken): "ZeroDivisionError: division by zero",
    }
    assert (result["default"], result["best"]) == (str(default), str(good))
    assert tuning.tuned_config(PROBLEM, H100) == good


def test_if_all_are_wrong_nothing_is_saved(launchers):
    launchers |= dict.fromkeys(launchers, lambda *args: None)
    assert "no config gave the right result for 1 of 1" in tune(*ONE, status=1).output
    assert not tuning.path().exists()


def test_a_dry_run_shows_the_table_and_writes_nothing(launchers, cache_folder):
    assert "nvfp4 bfloat16 3,40,64" in tune(*ONE, "--dry-run").stdout
    assert not cache_folder.exists()


def test_shapes_weights_and_rows_combine_without_repeats(launchers, tmp_path):
    matrices = {
        "a": torch.ones(8, 64),
        "b": torch.ones(8, 64),
        "c": torch.ones(16, 32),
        "bias": torch.ones(8),
    }
    save_file(matrices, tmp_path / "model.safetensors")
    shapes = [
        "--shape",
        "8,64",
        "--shape",
        "5,8,32",
        "-m",
        "1",
        "-m",
        "2",
        "--format",
        "mxfp4",
        "--dtype",
        "fp16",
        "--device",
        "cpu",
    ]
    tune(*shapes, "--weights", str(tmp_path / "model.safetensors"))
    expected = ("1,8,64", "2,8,64", "5,8,32", "1,16,32", "2,16,32")
    assert list(tuning.entries(H100)) == [f"mxfp4 float16 {shape}" for shape in expected]


def test_a_damaged_file_is_set_aside_and_a_newer_one_is_refused(launchers, cache_folder):
    cache_folder.mkdir()
    tuning.path().write_text("{")
    assert "damaged" in tune(*ONE).output
    assert [path.read_text() for path in cache_folder.glob("*.damaged-*")] == ["{"]
    tuning.path().write_text('{"version": 7}')
    assert "has version 7" in tune(*ONE, status=2).output
    assert "tuning file itself" in tune(*ONE, "--json", str(tuning.path()), "--overwrite", status=2).output
    assert tuning.path().read_text() == '{"version": 7}'


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "say what to tune"),
        ("--shape 1,32,64", "nothing to tune on cpu"),
        ("--shape 1,32,48", "48"),
        ("--shape 32", "'32'"),
        ("--shape 0,32,64", "at least 1"),
        ("--shape 32,64 -m 0", "at least 1"),
        ("--shape 1,32,64 -m 2", "--rows goes with"),
        ("--shape 1,32,64 --dtype fp32", "'fp32'"),
        ("--shape 1,32,64 --format int4", "'int4'"),
        ("--shape 1,32,64 --activations nvfp4", "must be 'auto' or 'fp8', got 'nvfp4'"),
        ("--weights missing.safetensors", "missing.safetensors is not a file"),
        ("--shape 32,64 " + " ".join(f"-m {m}" for m in range(1, 5002)), "at most 10000 GEMMs, got 10002"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input(args, message, cache_folder):
    assert message in tune(*args.split(), "--device", "cpu", status=2).output
    assert not cache_folder.exists()


@pytest.mark.compile
@pytest.mark.slow
def test_other_processes_fill_the_cache_that_this_one_reads(monkeypatch, tmp_path):
    # Gluon cannot be imported once the interpreter's setting differs from the one that Triton saw.
    pytest.importorskip("triton.experimental.gluon")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    problem = PROBLEM._replace(m=32)
    everything = list(heuristics.estimates(heuristics.tiles_for(H100), problem, H100))
    first, last = everything[0], next(each for each in everything if isinstance(each, WgmmaConfig))
    assert list(trials.compile_all({problem: [first, last, last]}, H100, 1)) == [(1, 2), (2, 2)]
    assert list(trials.compile_all({problem: [last]}, H100, 1)) == [(1, 1)]
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2


def test_linear_runs_what_was_tuned(fragment_gpu):
    output = tune("--shape", "24,1000,2048", "--format", "nvfp4", "--jobs", "4", "--json").stdout
    [result] = json.loads(output)["results"]
    assert len(result["screened_us"]) > 3
    assert not result["rejected"]

    forget_tuning()
    w, x = weight(1000, 2048, "nvfp4", fragment_gpu), rows(24, 2048, torch.bfloat16, fragment_gpu)
    assert fp4kit.explain(x, w).kernel == result["best"]
    assert "tuning file" in fp4kit.explain(x, w).reason
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


def test_activations_add_one_fp8_entry_for_both_dtypes(launchers):
    def w4a8(x, scales, w, bias, out):
        rounded = reference.round_weight_to_fp8(w.codes, w.scales, w.format, w.global_scale)
        out.copy_(reference.linear(x, rounded, ActQuant("fp8")))

    first, second, *_ = launchers
    launchers |= dict.fromkeys(launchers, lambda *args: None) | {first: torch_tiles.linear}
    launchers[second] = w4a8
    results = json.loads(
        tune(*ONE, "--dtype", "bf16", "--dtype", "fp16", "--activations", "auto", "--json").stdout
    )["results"]
    assert [(each["activations"], each["best"]) for each in results] == [(None, str(first))] * 2 + [
        ("fp8", str(second))
    ]
    assert [name.split()[1] for name in tuning.entries(H100)] == ["bfloat16", "float16", "float8_e4m3fn"]


def test_linear_runs_what_was_tuned_for_fp8(fragment_gpu):
    if not heuristics.fp8_tiles_for(DeviceInfo.of(fragment_gpu)):
        pytest.skip("needs FP8 tensor cores")
    args = "--shape", "2048,4096,4096", "--format", "nvfp4", "--activations", "fp8", "--jobs", "4", "--json"
    _, result = json.loads(tune(*args).stdout)["results"]
    assert len(result["screened_us"]) > 3
    assert not result["rejected"]

    forget_tuning()
    w, x = weight(4096, 4096, "nvfp4", fragment_gpu), rows(2048, 4096, torch.bfloat16, fragment_gpu)
    explanation = fp4kit.explain(x, w, activations="auto")
    assert explanation.kernel.endswith(result["best"])
    assert "tuning file" in explanation.reason
