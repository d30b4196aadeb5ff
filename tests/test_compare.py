"""The script that compares with Humming, on the CPU and with a stand-in for it."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "compare.py"


def contenders(x, w, copies, tuned):
    dense = w.dequantize(torch.float32)
    return {name: [lambda: x.float() @ dense.T] for name in ("default", "tuned")}


def test_it_writes_each_contenders_times(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(
        sys.modules, "humming_peer", SimpleNamespace(contenders=contenders, DEFAULT="default", TUNED="tuned")
    )
    monkeypatch.setattr("fp4kit.core.environment.find_device", lambda name: torch.device("cpu"))
    monkeypatch.chdir(tmp_path)
    Path("tuned.json").write_text('{"1,32,64": {}}')
    arguments = "--shapes 1,32,64 4,32,64 8,32,64 --max-rows 4 --tuned tuned.json --json r.json --plot r.png"
    monkeypatch.setattr(sys, "argv", ["compare.py", *arguments.split()])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(SCRIPT), run_name="__main__")

    assert not ending.value.code
    results = json.loads(Path("r.json").read_text())["results"]
    assert [result["m"] for result in results] == [1, 4, 1, 4]
    assert all(0 < result["peer_us"]["tuned"] <= result["peer_us"]["default"] for result in results)
    assert Path("r.png").read_bytes().startswith(b"\x89PNG")
    assert "nvfp4 over default:" in capsys.readouterr().out
