"""The manual's examples run, with the smallest agents and a fiftieth of their steps."""

import re
import shlex
from pathlib import Path

import pytest
from logs import TINY_OFFLINE
from tiny import TINY, TINY_STORM

import reverie
from reverie.cli import main
from reverie.core.options import option_names
from reverie.online.presets import CONFIGS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
TINY_COLLECTION = {"train_steps": 64, "envs": 2, "minibatches": 1, "checkpoints": 2}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def shrunk(function, **overrides):
    def call(*args, steps=5000, **kwargs):
        return function(*args, steps=int(steps) // 50, **kwargs | overrides)

    return call


def tiny_collection(collect):
    return shrunk(lambda env, **options: collect(env, **options | ({} if "policy" in options else TINY_COLLECTION)))


def tiny_training(train):
    def call(env=None, agent="dreamer", **options):
        sizes = TINY_STORM if agent == "storm" else TINY
        sizes = {name: sizes[name] for name in sizes.keys() & option_names(CONFIGS.get(agent, CONFIGS["custom"]))}
        sizes |= {"agent": agent, "envs": 2, "train_ratio": 4, "eval_episodes": 2, "report": False}
        sizes |= {"pretrain_updates": 3} if "data" in options else {}
        return train(*[env] if env else [], **options | sizes)

    return shrunk(call)


def tiny_inspection(inspect):
    return lambda subject, **options: inspect(subject, **options | (TINY if subject == ["CartPole-v1"] else {}))


def tiny_study(text):
    sizes = "".join(f"{name} = {value}\n" for name, value in (TINY | {"envs": 2, "train_ratio": 4}).items())
    return text.replace("seeds = 5", "seeds = 1").replace("steps = 20_000", f"steps = 60\n{sizes}")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name == "studies.md" else [])
        for name, text in PAGES.items()
        if "runs/" in text and "```" in text
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reverie, "train", tiny_training(reverie.train))
    monkeypatch.setattr(reverie, "train_offline", shrunk(reverie.train_offline, **TINY_OFFLINE, report=False))
    monkeypatch.setattr(reverie, "collect", tiny_collection(reverie.collect))
    monkeypatch.setattr(reverie, "resume", shrunk(reverie.resume, report=False))
    monkeypatch.setattr(reverie, "inspect", tiny_inspection(reverie.inspect))
    for text in blocks(PAGES[page], "toml"):
        Path(text.split()[1]).write_text(tiny_study(text))
    for command in re.findall(r"^reverie (.*)", "".join(blocks(PAGES[page], "sh")), re.MULTILINE):
        if "--preset" not in command:  # those need an extra and a GPU
            assert main(shlex.split(command, comments=True)) == 0
    exec("".join(blocks(PAGES[page], "python")), {})
    assert list(tmp_path.glob("runs/**/*.npz"))


def test_links_lead_to_pages():
    links = re.findall(r"\]\((?:docs/)?([\w-]+\.md)", "".join(PAGES.values()))
    assert set(links) == PAGES.keys() - {"README.md"}
