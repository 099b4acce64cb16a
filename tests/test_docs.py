"""The manual's examples run, with the smallest agent and a fiftieth of their steps."""

import re
import shlex
from pathlib import Path

import pytest
from tiny import TINY

import reverie
from reverie.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def shrunk(function, **overrides):
    return lambda *args, steps=5000, **kwargs: function(*args, steps=int(steps) // 50, **kwargs | overrides)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if blocks(text, "python")])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reverie, "train", shrunk(reverie.train, **TINY, envs=2, train_ratio=4, eval_episodes=2))
    monkeypatch.setattr(reverie, "resume", shrunk(reverie.resume))
    for command in re.findall(r"^reverie (.*)", "".join(blocks(PAGES[page], "sh")), re.MULTILINE):
        if "--preset" not in command:  # those need an extra and a GPU
            assert main(shlex.split(command, comments=True)) == 0
    exec("".join(blocks(PAGES[page], "python")), {})
    assert list(tmp_path.glob("runs/*/policy.npz"))


def test_links_lead_to_pages():
    links = re.findall(r"\]\((?:docs/)?(\w+\.md)", "".join(PAGES.values()))
    assert set(links) == PAGES.keys() - {"README.md"}
