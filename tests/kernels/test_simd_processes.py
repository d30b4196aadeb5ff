"""The CPU's kernels in processes of their own: forks, the cache on disk, and a Numba that will not work."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, sys, torch, fp4kit
w, x = fp4kit.quantize(torch.randn(256, 1024), "nvfp4"), torch.randn(200, 1024)
def check(m=2, **options):
    exact = x[:m].double() @ w.dequantize(torch.float32).double().T
    error = (fp4kit.linear(x[:m], w, **options) - exact).norm() / exact.norm()
    assert error < (0.2 if options else 1e-6), error
    return fp4kit.explain(x[:m], w)
"""


def output_of(script, before="", **environment):
    done = subprocess.run(
        [sys.executable, "-c", before + PRELUDE + textwrap.dedent(script)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_children_and_their_parent_go_on_multiplying():
    """The first fork comes after torch alone has started threads, and later ones while another is at work."""
    script = """
        import signal, threading
        from fp4kit.kernels.cpu import parallel

        def fork(generations):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                check(), check(200), check(200, activations="nvfp4")
                if generations > 1:
                    fork(generations - 1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            print(check().kernel)

        def keep_busy():
            while True:
                fp4kit.linear(x[:3], w)

        torch.set_num_threads(3)
        (x @ x.T).exp()
        assert "numba" not in sys.modules
        fork(2)
        threading.Thread(target=keep_busy, daemon=True).start()
        fork(1)
        parallel.parallel_for = parallel._run_on_pool
        check()
        fork(2)
        os._exit(0)
    """
    assert output_of(script, PYTHONUNBUFFERED="1").count("fused") == 5


@pytest.mark.slow
def test_the_cache_is_read_mended_and_done_without(tmp_path):
    script = """
        import numba, pathlib
        from fp4kit.core.formats import NVFP4
        from fp4kit.kernels.cpu import compiler

        def hits():
            compiler.compiled.cache_clear()
            isa = compiler.host_isas()[-1]
            return compiler.compiled("expand", isa, NVFP4).owner.cache_hits

        found = [hits()]
        if found == [1]:
            for pattern in "*.nbc", "*.nbi":
                for file in pathlib.Path(numba.config.CACHE_DIR).rglob(pattern):
                    file.write_bytes(file.read_bytes()[:100])
                found += [hits(), hits()]
            numba.core.caching.CacheImpl._locator_classes = []
            found += [hits()]
            check(200)
        print(found)
    """
    assert "[0]" in output_of(script, NUMBA_CACHE_DIR=str(tmp_path))
    assert "[1, 0, 1, 0, 1, 0]" in output_of(script, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("before", "environment", "reason"),
    [
        ("import sys; sys.modules['numba'] = None", {}, "Numba cannot be used (ModuleNotFoundError"),
        ("", {"NUMBA_DISABLE_JIT": "1"}, "NUMBA_DISABLE_JIT is set"),
    ],
    ids=["absent", "disabled"],
)
@pytest.mark.slow
def test_torch_takes_over_from_numba(before, environment, reason):
    lines = output_of("print(check())", before, **environment).splitlines()
    assert any(line.startswith("torch tiles: ") and reason in line for line in lines)
    assert sum("SlowPathWarning" in line and reason in line for line in lines) == 1
