"""Running an agent that has a latent world model: in an environment, on logs, or on one after the other."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.api import logs
from reverie.api.agents import Code, build_agent, build_algorithm, split_code, task_of
from reverie.api.env_records import record_of
from reverie.api.evaluators import LEAST_EPISODE_LIMIT, periodic_evaluator
from reverie.api.launching import Audience, Stage
from reverie.api.runs import adjusted_options
from reverie.core.codecs import Codecs
from reverie.core.options import from_options, to_options
from reverie.core.spaces import described_spaces
from reverie.core.trees import count_parameters
from reverie.data.dataset import Dataset
from reverie.envs.source import EnvSource, suite_of
from reverie.envs.stream import EnvStream, Step
from reverie.errors import ReverieError
from reverie.online import presets
from reverie.online.config import OnlineConfig
from reverie.online.logs import LoggedRows, blank_row
from reverie.online.loop import Interaction, Rehearsal
from reverie.online.optimism import alpha_schedule
from reverie.online.trainer import Trainer
from reverie.policies.evaluation import STEP_LIMIT
from reverie.policies.policy import Policy
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.loop import Cadence, Work
from reverie.runs.words import AGENT_TITLES, aligned, preset_line


class World(NamedTuple):
    source: EnvSource
    stream: EnvStream


class Logs(NamedTuple):
    record: Mapping[str, Any]
    dataset: Dataset | None
    """None once replay holds it."""


@dataclass(frozen=True)
class LatentLaunch:
    """A run, new or resumed, whose config is resolved."""

    config: OnlineConfig
    folder: RunFolder
    codecs: Codecs
    world: World | None
    logs: Logs | None
    judge: EnvSource | None
    """Where the policy is evaluated."""
    code: Code
    audience: Audience

    def run(self, new: bool) -> int:
        """Build everything first, so that what can be refused is refused before the folder is touched. Then train.

        Returns the number of updates.
        """
        config, run, folder = self.config, self.config.run, self.folder
        rows = LoggedRows.of(self.logs.dataset) if self.logs and self.logs.dataset else None
        trainer, description = self.trainer(rows), self._description()
        trainer.budget.require_disk(folder.replay)
        work: Work = Rehearsal(trainer, run.steps)
        if self.world:
            work = Interaction(
                trainer, self.world.stream, config, alpha_schedule(config.optimism, run.steps, self.code.schedule)
            )
        labels = self.logs.record["action_labels"] if self.logs else ()
        policy = Policy(work.controller, self.codecs, config.env, description["env"], labels)
        # Where episodes need not end, evaluation would otherwise cost far more than training.
        limit = min(STEP_LIMIT, max(LEAST_EPISODE_LIMIT, run.steps // run.envs))

        evaluator = periodic_evaluator(
            self.judge,
            policy,
            run.eval_episodes,
            run.seed,
            limit,
            run.workers if self.world and self.judge is self.world.source else 0,
        )
        with evaluator as evaluate, folder.writing(new), closing(trainer.replay):
            if rows and not folder.checkpoint.exists():
                folder.write_config(description)
                rows.fill(trainer.replay, self._codecs_for(rows), run.envs)
            cadence = Cadence(run.steps, self._eval_every, run.log_every, run.checkpoint_seconds)
            Stage(folder, description, evaluate, self.audience).perform(work, cadence, self.introduction(trainer))
        return trainer.counters.updates

    def trainer(self, rows: LoggedRows | None = None) -> Trainer:
        config, task, algorithm = self.config, task_of(self.config, self.codecs), build_algorithm(self.config)
        example: Step = self.world.stream.example if self.world else blank_row(self.codecs, 1).step
        shown = (
            example if self.world or not rows else rows.encoded(np.arange(min(16, len(rows.steps))), self.codecs).step
        )
        if rows and len(rows.steps) // config.run.envs <= algorithm.plan.length:
            needed = config.run.envs * (algorithm.plan.length + 1)
            raise ReverieError(f"The logs have {len(rows.steps)} observations, and a batch needs {needed}. Give more.")
        rng = None if self.folder.checkpoint.exists() else np.random.default_rng(config.run.seed)
        agent = build_agent(config, task, rng, shown.observation, self.code.model)
        logged = math.ceil(2 * self.logs.record["steps"] / config.run.envs) if self.logs else 0
        return Trainer(algorithm, agent, task, example, config, self.folder.replay, logged)

    def _codecs_for(self, rows: LoggedRows) -> Codecs:
        """Logged images may have another size and scale than the environment's."""
        return Codecs.of(rows.data.observation_space, self.codecs.action_space, self.config.env.image_size)

    @property
    def _eval_every(self) -> int:
        run = self.config.run
        if self.world and self.judge is self.world.source and self.judge.is_instance:
            return run.steps + 1  # evaluating in the one instance would cut a training episode short
        return run.eval_every or min(run.steps, max(5000 if self.world else 1, run.steps // 10))

    def _description(self) -> dict[str, Any]:
        source = self.world.source if self.world else None
        return {
            "kind": "online" if source else "latent",
            "env": record_of(source) if source else None,
            "eval_env": record_of(self.judge) if self.judge and self.judge is not source else None,
            "data": self.logs.record if self.logs else None,
            "options": to_options(self.config),
            "departures": presets.departures(self.config),
            "versions": library_versions(),
            **described_spaces(self.codecs),
        }

    def introduction(self, trainer: Trainer) -> str:
        """What was understood, and what is about to happen."""
        config, run, agent, lines = self.config, self.config.run, trainer.state.agent, {}
        kind = AGENT_TITLES.get(run.agent) or type(agent.model).__name__
        kind = kind if config.optimism.optimism == "none" else f"Optimistic {kind}"
        device = f"{config.learner.precision} on {jax.default_backend()}"
        schedule = f"{run.steps:,} updates on the logs"
        if self.world:
            source, plan = self.world.source, build_algorithm(config).plan
            lines["environment"] = f"{source.name}, {run.envs} at once, action repeat {config.env.action_repeat}"
            if suite_of(source.env) == "atari":
                lines["environment"] += f", sticky actions {config.env.sticky_actions}"
            schedule = f"{run.steps:,} steps, {run.train_ratio / config.learner.batch_steps:.3g} updates per step"
            if self.logs:
                schedule = f"{run.pretrain_updates:,} updates on the logs alone, then {schedule}"
            else:
                schedule += f" from about step {plan.prefill + plan.length * run.envs:,}"
        when = "at the end" if self._eval_every >= run.steps else f"every {self._eval_every:,} steps"
        lines |= logs.lines_of(self.logs.record) if self.logs else {}
        lines |= {
            "observations": str(self.codecs.observations.layout),
            "actions": f"{self.codecs.actions}{', masked' if self.codecs.observations.layout.mask else ''}",
            "agent": f"{kind}, {count_parameters(agent):,} parameters, {device}",
            "schedule": schedule,
            "replay": str(trainer.budget),
            "evaluation": f"{run.eval_episodes} episodes {when}" if run.eval_episodes and self.judge else "off",
            "folder": str(self.folder.path),
        }
        return aligned(lines | preset_line(run.preset, presets.departures(config)))


def resumed_config(folder: RunFolder, options: Mapping[str, Any]) -> tuple[Any, Code]:
    options, code = split_code(options)
    kind = presets.config_class(folder.read_config()["options"]["agent"])
    return from_options(kind, adjusted_options(folder, kind, options)), code
