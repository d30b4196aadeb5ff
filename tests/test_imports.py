"""Each part of the package imports only those that docs/architecture.md lists before it, in no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "fp4kit"
# The rest of the package must work without these.
CONFINED = {
    "transformers": ("models/hf/", "bench/model.py"),
    "diffusers": ("models/hf/",),
    "peft": ("models/training/adapters.py",),
    "triton": ("kernels/", "dispatch/select.py", "core/environment.py"),
    "vllm": ("vllm/",),
    "numba": ("kernels/cpu/",),
    "llvmlite": ("kernels/cpu/",),
    "matplotlib": ("cli/charts.py",),
    "rich": ("cli/",),
    "typer": ("cli/",),
}


def order():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    return [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)]


def imported_by(source):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def offences(path, source, parts):
    own = Path(path).parts[0].removesuffix(".py")
    allowed = parts[: parts.index(own) + 1]
    for name in imported_by(source):
        package, _, rest = name.partition(".")
        if package == "fp4kit":
            is_sound = rest.partition(".")[0] in allowed
        else:
            is_sound = package and path.startswith(CONFINED.get(package, ""))
        if not is_sound:
            yield f"{path} imports {name}"


def package_sources():
    return {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}


def find_cycle(sources):
    modules = {
        ".".join(("fp4kit", *Path(path).with_suffix("").parts)).removesuffix(".__init__"): source
        for path, source in sources.items()
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported_by(source)}
        for module, source in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_the_table_has_every_part():
    present = [path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))]
    assert sorted(order()) == sorted(present)


def test_the_layers_stay_in_order():
    layers = [
        "core",
        "reference",
        "kernels",
        "dispatch",
        "tensor",
        "ops",
        "nn",
        "checkpoints",
        "models",
    ]
    top = ["extras", "bench", "compat", "cli"]
    assert [part for part in order() if part in layers + top] == layers + top


def test_no_part_imports_a_later_one():
    sources, parts = package_sources(), order()
    assert len(sources) > len(parts)
    assert [line for path, source in sources.items() for line in offences(path, source, parts)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from fp4kit import ops",
        "from fp4kit import linear",
        "import fp4kit",
        "from ..ops import linear",
        "def later():\n    import fp4kit.tensor",
        "from transformers import AutoModel",
    ],
)
def test_a_wrong_import_is_found(source):
    assert len(list(offences("kernels/new.py", source, order()))) == 1


def test_no_modules_import_in_a_cycle():
    assert find_cycle(package_sources()) is None


@pytest.mark.parametrize(
    "back",
    [
        "from fp4kit.a import one",
        "from fp4kit.a.one import name",
        "from fp4kit.a import exported",
        "def later():\n    import fp4kit.a.one",
        "if TYPE_CHECKING:\n    from fp4kit.a.one import Name",
    ],
)
def test_a_cycle_is_found(back):
    sources = {"a/__init__.py": "from fp4kit.a.one import exported", "a/one.py": "from fp4kit.a import two"}
    assert find_cycle({**sources, "a/two.py": ""}) is None
    assert "fp4kit.a.two" in find_cycle({**sources, "a/two.py": back})
