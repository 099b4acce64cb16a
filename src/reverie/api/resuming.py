"""Continuing a run of either kind."""

from typing import Any

from reverie.api.runs import Run
from reverie.runs.folder import RunFolder
from reverie.storage import Location


def resume(run: Location, **arguments: Any) -> Run:
    """Continue a run from its checkpoint. `steps` may raise the budget.

    It takes the keywords of `train` or of `train_offline`, whichever began the run. What was given as code (an
    environment or its factory, a world model, a schedule for α, a reward function) must be given again. An offline
    run needs its `data` again only if it stopped while fitting, and no file still holds that data in the same place.
    """
    folder = RunFolder(run)
    if (kind := folder.read_config()["kind"]) == "offline":
        from reverie.api.offline import resume_offline

        return resume_offline(folder, **arguments)
    from reverie.api.latent_offline import resume_latent
    from reverie.api.online import resume_online

    remembered: dict[str, Any] = {"agent": run.agent} if isinstance(run, Run) and run.agent else {}
    return (resume_online if kind == "online" else resume_latent)(folder, **remembered | arguments)
