"""The docs' examples run, and their signatures, options and links are true."""

import gzip
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp4kit
from fp4kit.dispatch import tuning
from tests import pages, public, tiny
from tests.models.test_commands import run
from tests.models.test_native import may_register  # noqa: F401
from tests.models.test_sharding import LOOPBACK, RENDEZVOUS, TORCHRUN
from tests.pages import PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These install, or start the tests themselves. vLLM's commands are checked in its own environment.
NOT_RUN = ("pip", "make", "vllm", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")
# Their commands measure for minutes on a GPU, so they are only parsed.
MEASURING = ("docs/performance.md", "docs/tuning.md")


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What a reader is taken to have. A folder wins over a hub model, so small ones stand in for those."""
    folder = tmp_path_factory.mktemp("belongings")
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "max_position_embeddings": 512}
    model = tiny.model(**sizes, hidden_size=96, num_hidden_layers=1)
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(folder / SMOLLM2)
    fp4kit.save_model(fp4kit.quantize_model(model), folder / "smollm2-nvfp4", tokenizer=tiny.tokenizer())
    fp4kit.save_model(fp4kit.quantize_model(tiny.mixture("gpt_oss"), "mxfp4"), folder / "openai/gpt-oss-20b")
    text = PAGES["README.md"][:1000]
    (folder / "held-out.txt").write_text(text, encoding="utf-8")
    (folder / "train.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": text}).encode()))
    return folder


def run_command(words, monkeypatch):
    match words:
        case ["fp4kit", *arguments]:
            run(*arguments)
        case ["python", script, *arguments] if script.startswith("examples/"):
            pytest.importorskip("peft")
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            runpy.run_path(str(ROOT / script), run_name="__main__")
        case [program, *_]:
            assert program in NOT_RUN or words[1].startswith("benchmarks/"), words


def run_python(text, scope):
    if launch := re.match(r"# torchrun (--nproc-per-node \d+) (\S+)", text):
        Path(launch[2]).write_text(text)
        result = subprocess.run(
            [sys.executable, *TORCHRUN, *launch[1].split(), *RENDEZVOUS, launch[2]],
            env={**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stderr
    elif torch.cuda.is_available() or not text.startswith("# This one needs a GPU."):
        exec(compile(text, "<example>", "exec"), scope)


def has_examples(page):
    return page not in MEASURING and {"python", "sh"} & {language for language, _ in pages.blocks(page)}


def slow_if_it_starts_ranks(page):
    return pytest.param(page, marks=[pytest.mark.slow] * ("# torchrun" in PAGES[page]))


@pytest.mark.filterwarnings("ignore:fp4kit.*tokens asked for")
@pytest.mark.usefixtures("may_register")
@pytest.mark.parametrize("page", [slow_if_it_starts_ranks(page) for page in PAGES if has_examples(page)])
def test_a_pages_examples_run_in_order(page, belongings, tmp_path, monkeypatch, clean_memory):
    # The README is where that checkpoint comes from.
    made_here = shutil.ignore_patterns(*["smollm2-nvfp4"] * (page == "README.md"))
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "home", ignore=made_here))
    if page in ("docs/calibration.md", "docs/quality.md"):
        pytest.importorskip("datasets")
    if page == "docs/diffusers.md":
        from tests.models.test_diffusers import whole_flux

        whole_flux().save_pretrained("black-forest-labs/FLUX.1-schnell")
    scope = {}
    for language, text in pages.blocks(page):
        if language == "python":
            run_python(text, scope)
        for words in pages.lines_of(text) if language == "sh" else ():
            run_command(words, monkeypatch)


def assert_known_options(words):
    """For a command that is only mentioned, and may lack its arguments."""
    if words[0] == "fp4kit":
        command = public.commands()[" ".join(word for word in words[:2] if not word.startswith("-"))]
        known = {spelling for each in command.params for spelling in each.opts}
    else:
        known = set(re.findall(r'"(--[\w-]+)"', (ROOT / words[1]).read_text(encoding="utf-8")))
    assert {word for word in words if word.startswith("--")} <= known, words


def assert_parses(words):
    assert_known_options(words)
    if words[0] == "fp4kit":
        public.commands()[f"fp4kit {words[1]}"].make_context(words[1], words[2:])


@each_page
def test_commands_and_options_exist(page):
    for words in pages.commands(page):
        if words[0] not in NOT_RUN:
            assert_parses(words)
    for mention in re.findall(r"`((?:fp4kit|python (?=\w+/))[ \w][^`]*)`", pages.prose(page)):
        assert_known_options(mention.split())
    options = {
        spelling
        for command in public.commands().values()
        for each in command.params
        for spelling in each.opts
    }
    mentioned = set(re.findall(r"`(--[a-z][\w-]+)", pages.prose(page)))
    # The exceptions are vLLM's, llama.cpp's and compute-sanitizer's.
    assert mentioned <= options | {"--help", "--quantization", "--fp8-as-q8"} or page in (
        "docs/testing.md",
        "docs/serving.md",
    )


@pytest.mark.parametrize("name", ["quantize", "generate", "chat", "eval", "inspect", "convert"])
def test_the_examples_in_help_parse(name):
    examples = pages.lines_of(run(name, "--help").stdout.split("Examples:")[1])
    assert len(examples) > 1
    for words in examples:
        assert words[:2] == ["fp4kit", name]
        assert_parses(words)


def signatures():
    for page in PAGES:
        written = [text for language, text in pages.blocks(page) if language == "signatures"]
        written += re.findall(r"`(\w+\.from_packed\(.+?\))`", pages.prose(page))
        yield from (
            pages.SIGNATURE.fullmatch(line).groups() for line in "\n".join(written).splitlines() if line
        )


@pytest.mark.parametrize(("name", "written"), list(signatures()), ids=[name for name, _ in signatures()])
def test_a_signature_is_the_real_one(name, written):
    real = inspect.signature(eval(name, {"fp4kit": fp4kit, **vars(fp4kit.extras), **vars(fp4kit)}))
    bare = [each.replace(annotation=each.empty) for each in real.parameters.values() if each.name != "self"]
    assert inspect.Signature(bare) == inspect.signature(eval(f"lambda {written}: None", {"torch": torch}))


def test_every_public_name_and_option_is_documented():
    text = "\n".join(PAGES.values())
    names = [name.rpartition(".")[2] for name, _ in public.exports() if name != "fp4kit.__version__"]
    names += [
        each.opts[0]
        for command in public.commands().values()
        for each in command.params
        if each.opts[0][0] == "-"
    ]
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", text)] == []


def test_the_tuning_file_that_is_shown_can_be_read(tmp_path):
    (shown,) = (text for language, text in pages.blocks("docs/tuning.md") if language == "json")
    (tmp_path / "tuning.json").write_text(shown)
    assert tuning.read(tmp_path / "tuning.json") == json.loads(shown)["cards"]


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", pages.prose(page)):
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in pages.anchors(target.relative_to(ROOT).as_posix()), (path, anchor)
    assert page == "README.md" or f"({page})" in PAGES["README.md"]


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_the_files_that_are_named_exist(page):
    files = [
        file.as_posix()
        for top in ("src", "tests", "benchmarks", "examples")
        for file in (ROOT / top).rglob("*.py")
    ]
    # Those two are other projects'.
    for name in set(re.findall(r"`([\w/]+\.py)`", pages.prose(page))) - {"cutlass_kernels.py", "argparse.py"}:
        assert any(file.endswith(f"/{name}") for file in files), name
