"""The examples of the README and the tutorial, as they are printed, and what the pages must list.

Links and anchors are checked by `mkdocs build`, in scripts/test.
"""

import contextlib
import io
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

import hyper_parallel as hp
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


class Step(NamedTuple):
    program: str
    ranks: int
    printed: str


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def tutorial_steps():
    script, *steps = blocks(TUTORIAL, "python")
    for lines, console in zip(steps, blocks(TUTORIAL, "console"), strict=True):
        command, _, printed = console.partition("\n")
        ranks = re.search(r"--nproc-per-node (\d+)", command)
        program = script.replace("# the step goes here", lines)
        yield Step(program, int(ranks[1]) if ranks else 1, printed)


def output_of(step):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(step.program, {})
    return output.getvalue()


def check_steps_for_these_ranks(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    steps = [step for step in tutorial_steps() if step.ranks == dist.get_world_size()]
    found = "".join(map(output_of, steps))
    shown = "".join(step.printed for step in steps) if dist.get_rank() == 0 else ""
    assert found == shown, f"The steps print:\n{found}"


@on_ranks(4)
def on_four_ranks(tmp_path, monkeypatch):
    check_steps_for_these_ranks(tmp_path, monkeypatch)


@on_ranks(2)
def on_two_ranks(tmp_path, monkeypatch):
    check_steps_for_these_ranks(tmp_path, monkeypatch)
    assert Path("weights/model.safetensors").is_file()


@pytest.mark.ranks(device="cpu", repeats=False)
def test_each_step_of_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    plain, *sharded = tutorial_steps()
    assert {step.ranks for step in sharded} == {2, 4}
    assert sharded[-1].printed.startswith(plain.printed)
    assert output_of(plain) == plain.printed
    on_four_ranks(device="cpu", tmp_path=tmp_path, monkeypatch=monkeypatch)
    on_two_ranks(device="cpu", tmp_path=tmp_path, monkeypatch=monkeypatch)  # resumes their save


@on_ranks(2, bare=True)
def test_the_readmes_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(README, "python")
    exec(example, names := {})
    assert names["model"][0].weight.to_local().shape == (32, 64)
    assert list(Path("run").iterdir())


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference.md").read_text()
    entries = re.findall(r"^::: hyper_parallel\.(\S+)", page, re.MULTILINE)
    public = {*hp.__all__, *(f"optim.{name}" for name in hp.optim.__all__)}
    assert public <= {*entries, *re.findall(r"`(\w+)`", page)}


def test_the_readme_links_every_page():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    assert pages <= set(re.findall(r"\]\((docs/[^)#]+)", README))
