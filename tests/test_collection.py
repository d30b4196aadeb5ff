"""pytest-xdist runs nothing unless every worker gives the tests the same names."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_names_depend_on_neither_the_clock_nor_the_process(request):
    # Workers start together, so by themselves they seldom trip on a name that has the time in it.
    listing = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider"],
        cwd=request.config.rootpath,
        env=os.environ | {"PYTHONHASHSEED": "random", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert listing.returncode == 0, listing.stdout + listing.stderr
    later = {line.rpartition("::")[2] for line in listing.stdout.splitlines()}
    assert [item.name for item in request.session.items if item.name.rpartition("::")[2] not in later] == []
