"""Fitting the ensemble inside a run's folder, and storing it there."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.core.codecs import Codecs
from reverie.core.moments import Moments
from reverie.core.trees import filled, named_arrays, stacked
from reverie.data.formats.native import write_native
from reverie.offline.config import OfflineConfig
from reverie.offline.ensemble import Ensemble, Errors, Model
from reverie.offline.fitting import Fitter, Panel
from reverie.offline.support import Limits
from reverie.offline.survey import Survey
from reverie.ppo.network import RecurrentController
from reverie.runs.folder import RunFolder, locked
from reverie.runs.interrupts import deferred_interrupts
from reverie.runs.progress import Display
from reverie.storage import Location, open_arrays, replacing, save_arrays


class Fitted(NamedTuple):
    """All that a run has learned of its logs."""

    training: Panel
    judges: Panel
    clone: RecurrentController


def fit_in_folder(fitter: Fitter, folder: RunFolder, config: OfflineConfig, quiet: bool) -> None:
    """Fit, from where an earlier attempt stopped, and save the models with their held-out errors."""
    if folder.fitting.exists():
        with open_arrays(folder.fitting, "unfinished fit") as (_, stored):
            fitter.state = filled(fitter.state, stored.group("state"))
    saved = time.monotonic()
    with Display(fitter.total, quiet, unit="model updates") as display, deferred_interrupts() as stop:
        while fitter.updates < fitter.total:
            fitter.advance()
            display.returns["held-out error"] = float(np.median(fitter.state.errors.dynamics))
            display.update(fitter.updates, force=fitter.updates == fitter.total)
            is_due = fitter.updates == fitter.total or time.monotonic() - saved >= config.run.checkpoint_seconds
            if stop.is_set() or is_due:
                save_arrays(folder.fitting, "unfinished fit", {}, state=named_arrays(fitter.state))
                saved = time.monotonic()
            if stop.is_set():
                raise folder.stopped(f"model update {fitter.updates:,}")
    count = config.ensemble.models
    groups = fitter.kept(np.s_[:count]), fitter.kept(np.s_[count:])
    (training, judges), clone = fitter.panels(groups, config.ppo)
    errors = {"error": fitter.state.errors.dynamics, "training_error": fitter.training_errors()}
    fits = [
        {
            name: float(values[index]) if np.isfinite(values[index]) else None
            for name, values in jax.device_get(errors).items()
        }
        | {"kept": index in np.concatenate(groups), "judge": index >= count}
        for index in range(fitter.state.errors.ending.size)
    ]
    fits.sort(key=lambda fit: (fit["judge"], not fit["kept"]))  # so that model i is the same here and in the metrics
    write_native(fitter.held_out, folder.held_out)
    judges = judges._replace(ensemble=judges.ensemble._replace(survey=None))  # type: ignore[arg-type]
    parts = {name: named_arrays(part) for name, part in Fitted(training, judges, clone)._asdict().items()}
    save_arrays(folder.models, "ensemble", {"fits": fits}, **parts)
    folder.fitting.unlink(missing_ok=True)


def fit_once(fit: Callable[[], None], folder: RunFolder, shared: Location | None, identity: Any) -> None:
    """Copy the models of this `identity` from the `shared` folder, or else `fit` them and leave a copy there."""
    if shared is None:
        fit()
        return
    common = RunFolder(Path(shared, hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]))
    with locked(common.path, patience=math.inf):
        source, target = (common, folder) if common.models.exists() else (folder, common)
        if source is folder:
            fit()
        for name in ("held_out", "models"):
            with replacing(getattr(target, name)) as file:
                file.write(getattr(source, name).read_bytes())


def load_fitted(folder: RunFolder, codecs: Codecs, config: OfflineConfig) -> Fitted:
    layout = codecs.observations.layout
    with open_arrays(folder.models, "ensemble") as (_, stored):
        parts: Any = stored.group("training").group("ensemble").group("survey")
        moments: Any = {name: Moments(**parts.group(name)) for name in ("inputs", "targets")}
        survey = Survey(**moments, **{name: parts[name] for name in Survey._fields if name not in moments})

        def panel(group: Any) -> Panel:
            errors = Errors(**group.group("ensemble").group("errors"))
            blank = stacked([Model(survey, layout, config.ensemble, rng=None)] * len(errors.ending))
            models = filled(blank, group.group("ensemble").group("models"))
            return Panel(Ensemble(models, errors, survey), Limits(**group.group("limits")))

        clone = RecurrentController(layout, codecs.actions.layout, config.ppo, rng=None)
        return Fitted(
            panel(stored.group("training")), panel(stored.group("judges")), filled(clone, stored.group("clone"))
        )
