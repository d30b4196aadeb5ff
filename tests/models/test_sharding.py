"""Tensor and data parallelism, on two gloo processes over loopback. `tests/ranks*.py` have the checks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TORCHRUN = "-m", "torch.distributed.run", "--local-addr=127.0.0.1"
RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize("module", ["tests.ranks", "tests.ranks_training"])
@pytest.mark.slow
def test_two_ranks_agree_with_one_process(device, tmp_path, module):
    checks = pytest.importorskip(module).CHECKS
    result = subprocess.run(
        [
            sys.executable,
            *TORCHRUN,
            "--nproc-per-node=2",
            *RENDEZVOUS,
            "-m",
            module,
            tmp_path,
            device.type,
        ],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert outcomes.keys() == checks.keys()
        assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))
