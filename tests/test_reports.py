import json
import shutil
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

import reverie
from reverie import ReverieError
from reverie.cli import main

FIXTURES = Path(__file__).parent / "fixtures" / "1"
NASTY = "=1+1</td><script>document.title='run'</script> $x^"


def scored_run(folder, env, seed, score, **options):
    """All that a comparison reads of a run."""
    config = json.loads((FIXTURES / "dreamer/config.json").read_text())
    config["env"]["name"] = env
    config["options"] |= {"seed": seed, **options}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    rows = [{"step": step, "eval/return": score * step / 100, "seconds": step} for step in (50, 100)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The plain agent has one outlier. On Pong, a random player scores -21 and a human 15."""
    folder = tmp_path_factory.mktemp("runs")
    for seed, score in enumerate([-3, -3, -3, -3, 42]):
        scored_run(folder / f"a{seed}", "atari/pong", seed, score, optimism="none")
        scored_run(folder / f"b{seed}", "atari/pong", seed, score + 9)
    scored_run(folder / "c", NASTY, 0, 1.0)
    return folder


@pytest.fixture(scope="module")
def page(runs):
    return reverie.report(runs)


def test_the_tables_hold_the_known_answers(page):
    scores, aggregates, comparisons = (
        pd.read_csv(page.path.parent / f"report-tables/{name}.csv") for name in ("scores", "aggregates", "comparisons")
    )
    plain = scores.iloc[0]
    assert (plain.method, plain["mean"], plain["standard error"], plain["seed 4"]) == ("optimism none", 6, 9, 42)
    assert plain.low == -3 < 15 <= plain.high <= 33
    assert aggregates[["mean", "IQM", "optimality gap"]].to_numpy().round(6).tolist() == [
        [0.75, 0.5, 0.4],
        [1, 0.75, 0.2],
    ]
    assert comparisons.iloc[0][["probability of improvement", "paired difference low"]].tolist() == pytest.approx(
        [0.84, 0.25]
    )
    assert page.tables["gains"].iloc[0, 1] == 150
    assert scores.task.iloc[-1] == f"'{NASTY}"


def test_the_command_prints_the_table_and_its_protocol(runs, tmp_path, capsys):
    assert main(["report", str(runs / "a0"), str(runs / "a4"), f"--out={tmp_path / 'page.html'}"]) == 0
    printed = capsys.readouterr().out
    assert "19.5" in printed and "its last evaluation" in printed
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(ReverieError, match="is not a report"):
        reverie.report(runs, out=tmp_path / "mine.html")
    scored_run(tmp_path / "unfinished", "atari/pong", 9, 0.0, steps=101)
    assert reverie.report(runs / "a0", tmp_path / "unfinished", out=tmp_path / "page.html").tables["scores"][
        "mean"
    ].tolist() == [-3]
    with pytest.raises(ReverieError, match="Leave out the copies"):
        reverie.report(runs / "a0", runs / "a0", out=tmp_path / "twice.html")


def test_pages_open_in_a_browser_and_need_no_other_file(page, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    offline = shutil.copytree(FIXTURES / "offline", tmp_path / "offline")
    wanted = {
        page.path: ["Aggregate scores", "Against the baseline", "Learning curves", "Scores"],
        reverie.report(offline).path: [
            "Losses",
            "Real against imagined",
            "Models and curriculum",
            "Hidden states",
            "Where the time went",
        ],
    }
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        for index, (path, headings) in enumerate(wanted.items()):
            tab, events = browser.new_page(), []
            tab.on(
                "request", lambda request, events=events: request.url.startswith("data:") or events.append(request.url)
            )
            tab.on("console", lambda message, events=events: events.append(message.text))
            tab.goto(address := Path(shutil.copy(path, tmp_path / f"{index}.html")).as_uri())
            assert events == [address]
            assert set(headings) <= set(tab.locator("h2").all_inner_texts())
            widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(widths) >= 4 and min(widths) > 300
            assert tab.evaluate("[document.scripts.length, document.body.scrollWidth <= innerWidth]") == [0, True]
            assert (NASTY in tab.inner_text("body")) == (path == page.path)
        with tab.expect_download() as download:
            tab.locator("a[download='models.csv']").click()
        assert len(pd.read_csv(StringIO(Path(download.value.path()).read_text()))) == 5
