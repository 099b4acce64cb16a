"""Each command: its Python call, and its result as data for JSON and as text."""

import json
from collections.abc import Callable
from typing import Any

import reverie
from reverie.runs.words import aligned, column_list, in_bytes, in_time, last_line

Result = tuple[dict[str, Any], str]


def summarised(run: reverie.Run) -> Result:
    summary = run.summary()
    text = "{run}: {steps:,} steps and {updates:,} updates in {seconds:,.0f} s".format(**summary)
    if summary.get("imagined_return") is not None:
        text += f", return in the models {summary['imagined_return']:.5g}"
    if summary["eval_step"] == summary["steps"]:
        text += f", evaluation return {summary['eval_return']:.5g}"
    return summary, f"{text}\n{run.verdict}" if "verdict" in summary else text


def train(**arguments: Any) -> Result:
    return summarised(reverie.train(**arguments))


def offline(**arguments: Any) -> Result:
    return summarised(reverie.train_offline(**arguments))


def resume(**arguments: Any) -> Result:
    return summarised(reverie.resume(**arguments))


def evaluate(**arguments: Any) -> Result:
    result = reverie.evaluate(**arguments)
    if isinstance(result, reverie.Verdict):
        return {"verdict": result.summary()}, str(result)
    returns = result.returns.tolist()
    summary = {"mean_return": result.mean, "std_return": result.std, "episodes": len(returns), "returns": returns}
    spread = f"standard deviation {result.std:.5g}, from {min(returns):.5g} to {max(returns):.5g}"
    text = f"Mean return {result.mean:.5g} over {len(returns)} episodes ({spread})"
    text += f"; {result.unfinished} did not end and were cut" if result.unfinished else ""
    return {**summary, "lengths": result.lengths.tolist(), "unfinished": result.unfinished}, text


def collect(out: str, **arguments: Any) -> Result:
    found = {"out": out, **reverie.inspect(reverie.collect(out=out, **arguments))}
    text = "{out}: {steps:,} steps in {episodes:,} episodes, mean return {mean_return:.5g}".format(**found)
    return found, f"{text}, behaviour policy {found['behaviour']['return']:.5g}"


def inspect(**arguments: Any) -> Result:
    found = reverie.inspect(**arguments)
    lines = {"environment": f"{found['env']}, played at random"} if "env" in found else {}
    lines |= {"steps": f"{found['steps']:,}", "episodes": f"{found['episodes']:,}"}
    if found["length_range"]:
        lines["lengths"] = "{:,} to {:,}".format(*found["length_range"])
    if found["mean_return"] is not None:
        spread = ", from {:.5g} to {:.5g}".format(*found["return_range"]) if "return_range" in found else ""
        lines["returns"] = f"mean {found['mean_return']:.5g}{spread}"
    if found.get("behaviour"):
        lines["behaviour"] = "return {return:.5g} in {env}".format(**found["behaviour"])
    lines["endings"] = ", ".join(f"{count:,} {kind}" for kind, count in found["endings"].items() if count) or "none"
    for role in ("observation", "action"):
        lines[f"{role}s"] = found[f"{role}_space"] + (f"\nread as {found[f'{role}s']}" if "env" in found else "")
    if "horizon" in found:
        lines |= {
            "horizon": "{horizon:,} steps ({horizon_reason})".format(**found),
            "columns": column_list(found["columns"]),
        }
    return found, aligned(lines | {"notes": "\n".join(found["notes"]), "a run needs": cost_lines(found["cost"])})


def cost_lines(cost: dict[str, Any]) -> str:
    forms: dict[str, Callable[[Any], str]] = {
        **{name: f"{{:,}} {name}".format for name in ("steps", "frames", "updates", "ensembles", "parameters")},
        "replay_bytes": lambda size: f"{in_bytes(size)} of disk for replay",
        "disk_bytes": lambda size: f"{in_bytes(size)} of disk",
        "memory_bytes": lambda size: f"about {in_bytes(size)} of memory",
        "seconds": lambda seconds: f"about {in_time(seconds)} on this machine, without evaluations",
        "core_seconds": lambda seconds: f"very roughly {in_time(seconds)} of one CPU core",
    }
    return "\n".join(form(cost[name]) for name, form in forms.items() if name in cost)


def sweep(**arguments: Any) -> Result:
    study = reverie.sweep(**arguments)
    if isinstance(study, dict):
        lines = {"study": f"{study['title']}: valid", "runs": "{to_do:,} to do, of {runs:,}".format(**study)}
        return study, aligned(lines | {"they need": cost_lines(study)})
    table, failures = study.table, study.failures
    found = {"study": str(study.path), "runs": json.loads(table.to_json(orient="records")), "failures": failures}
    parts = [f"{name} failed: {last_line(reason)}" for name, reason in failures.items()]
    if len(table):
        keys = [table[key].astype(str) for key in table if key not in ("seed", "score")]
        summary = table.score.groupby(keys, sort=False, dropna=False).agg(["count", "mean", "sem"])
        parts = [summary.to_string(float_format="{:.5g}".format), *parts, f"See {study.folder.report}"]
    return found, "\n".join(parts)


def report(runs: list[str], **arguments: Any) -> Result:
    written = reverie.report(runs, **arguments)
    found, parts = {"report": str(written.path)}, [f"Wrote {written.path}"]
    if written.protocol:
        scores = written.tables["scores"]
        found |= {"protocol": written.protocol, "scores": json.loads(scores.to_json(orient="records"))}
        protocol = f"A run's score is {written.protocol}. Low and high bound the mean's 95% bootstrap interval."
        parts = [scores.to_string(index=False, float_format="{:.5g}".format, na_rep=""), protocol, *parts]
    return found, "\n".join(parts)


def export(**arguments: Any) -> Result:
    exported = reverie.export(**arguments)
    found = {"out": str(exported.path), "inputs": exported.inputs, "outputs": exported.outputs}
    lines = {
        side: "\n".join(f"{name} {form}" for name, form in getattr(exported, side).items())
        for side in ("inputs", "outputs")
    }
    return found, aligned({"wrote": exported.path, **lines})


def probe(run: str, **arguments: Any) -> Result:
    from reverie.runs.folder import RunFolder

    study, picture = reverie.probe(run, **arguments), RunFolder(run).hidden_states
    found = {"sources": study.sources, "accuracy": study.accuracy, "chance": study.chance, "picture": str(picture)}
    found |= {"confusion": study.confusion.tolist(), "explained_variance": study.explained.tolist()}
    return found, f"Held-out accuracy {study.accuracy:.0%}, where chance is {study.chance:.0%}. See {picture}"
