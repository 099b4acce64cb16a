"""Each command: its Python call, and its result as data for JSON and as text."""

from typing import Any

import reverie

Result = tuple[dict[str, Any], str]


def summarised(run: "reverie.Run") -> Result:
    summary = run.summary()
    text = "{run}: {steps:,} steps and {updates:,} updates in {seconds:,.0f} s".format(**summary)
    if summary.get("imagined_return") is not None:
        text += f", return in the models {summary['imagined_return']:.5g}"
    if summary["eval_step"] == summary["steps"]:
        text += f", evaluation return {summary['eval_return']:.5g}"
    return summary, text


def train(**arguments: Any) -> Result:
    return summarised(reverie.train(**arguments))


def offline(**arguments: Any) -> Result:
    return summarised(reverie.train_offline(**arguments))


def resume(**arguments: Any) -> Result:
    return summarised(reverie.resume(**arguments))


def evaluate(**arguments: Any) -> Result:
    result = reverie.evaluate(**arguments)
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
    from reverie.runs.progress import aligned, column_list

    found = reverie.inspect(**arguments)
    lines = {"steps": f"{found['steps']:,}", "episodes": f"{found['episodes']:,}"}
    if found["length_range"]:
        lines["lengths"] = "{:,} to {:,}".format(*found["length_range"])
    if found["return_range"]:
        lines["returns"] = "mean {:.5g}, from {:.5g} to {:.5g}".format(found["mean_return"], *found["return_range"])
    if found["behaviour"]:
        lines["behaviour"] = "return {return:.5g} in {env}".format(**found["behaviour"])
    lines |= {
        "endings": ", ".join(f"{count:,} {kind}" for kind, count in found["endings"].items() if count) or "none",
        "observations": found["observation_space"],
        "actions": found["action_space"],
        "horizon": "{horizon:,} steps ({horizon_reason})".format(**found),
        "columns": column_list(found["columns"]),
        "notes": "\n".join(found["notes"]),
    }
    return found, aligned(lines)


def probe(run: str, **arguments: Any) -> Result:
    from reverie.runs.folder import RunFolder

    study, picture = reverie.probe(run, **arguments), RunFolder(run).hidden_states
    found = {"sources": study.sources, "accuracy": study.accuracy, "chance": study.chance, "picture": str(picture)}
    found |= {"confusion": study.confusion.tolist(), "explained_variance": study.explained.tolist()}
    return found, f"Held-out accuracy {study.accuracy:.0%}, where chance is {study.chance:.0%}. See {picture}"
