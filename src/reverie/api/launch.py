"""Assembling an online run, new or resumed, from its resolved config."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from reverie.api.agents import build_agent
from reverie.api.env_records import record_of
from reverie.api.policies import require_matching_spaces, save_policy
from reverie.core.options import to_options
from reverie.core.trees import count_parameters
from reverie.envs.source import EnvLike, EnvSource, suite_of
from reverie.envs.stream import EnvStream
from reverie.online import presets
from reverie.online.agent import Agent
from reverie.online.config import TrainConfig
from reverie.online.evaluation import PARALLEL_EPISODES, STEP_LIMIT, Evaluation, play_episodes
from reverie.online.loop import Evaluator, Loop, Position
from reverie.online.optimism import Schedule, alpha_schedule
from reverie.online.policy import Controller, Policy
from reverie.online.trainer import Trainer
from reverie.reports.curve import draw_curve
from reverie.runs.arrays import open_arrays
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.interrupts import deferred_interrupts
from reverie.runs.metrics import MetricLog
from reverie.runs.progress import Display


@dataclass(frozen=True)
class Launch:
    config: TrainConfig
    folder: RunFolder
    source: EnvSource
    eval_env: EnvLike | None
    schedule: Schedule | None
    quiet: bool

    def run(self, envs: Sequence[gym.Env], resume_at: int | None = None) -> None:
        """Build everything first, so that what can be refused is refused before the folder is touched. Then train."""
        config, run, folder = self.config, self.config.run, self.folder
        alpha = alpha_schedule(config.optimism, run.steps, self.schedule)
        stream = EnvStream(envs, config.env.image_size)
        first = stream.reset(np.random.SeedSequence([run.seed, resume_at or 0]))
        rng = np.random.default_rng(run.seed) if resume_at is None else None
        layouts = stream.observations.layout, stream.actions.layout
        trainer = Trainer(build_agent(config, *layouts, rng, first.observation), first, config)
        description = self._description()
        spaces = stream.observations.space, stream.actions.space

        with self._evaluator(stream) as evaluate, folder.writing(), Display(run.steps, self.quiet) as display:
            position = self._start() if resume_at is None else self._restore(trainer)
            if position.finished_at == run.steps:
                display.say(f"The run is complete at {run.steps:,} steps. Raise steps to go on.")
            else:
                folder.write_config(description)
                display.say(self._introduction(stream, trainer.state.agent))
                with (
                    closing(MetricLog(folder, position.steps, position.log_size)) as log,
                    deferred_interrupts() as stop,
                ):
                    Loop(
                        trainer=trainer,
                        stream=stream,
                        config=config,
                        position=position,
                        folder=folder,
                        log=log,
                        display=display,
                        interrupt=stop,
                        alpha=alpha,
                        save_policy=partial(save_policy, folder.policy, description, *spaces),
                        evaluate=evaluate,
                        eval_every=self._eval_every,
                    ).run(first)
            if not trainer.counters.updates:
                warnings.warn(
                    "The budget ended before training began, so the policy is untrained. Raise steps.", stacklevel=3
                )
            draw_curve(folder, self.source.name)

    def _start(self) -> Position:
        self.folder.require_vacant()  # again, now that no other process can claim it
        return Position()

    def _restore(self, trainer: Trainer) -> Position:
        with open_arrays(self.folder.checkpoint, "checkpoint") as (header, stored):
            trainer.restore(stored)
            return Position(**header["position"])

    @property
    def _eval_source(self) -> EnvSource:
        if self.eval_env is None or self.eval_env == self.source.env:
            return self.source
        return EnvSource(self.eval_env, self.config.env)

    @property
    def _eval_every(self) -> int:
        run = self.config.run
        if self.source.is_instance and self._eval_source is self.source:
            return run.steps  # evaluating in the one instance would cut a training episode short
        return run.eval_every or max(5000, run.steps // 10)

    @contextmanager
    def _evaluator(self, stream: EnvStream) -> Iterator[Evaluator | None]:
        run, trained_in, source = self.config.run, record_of(self.source), self._eval_source
        # Where episodes need not end, evaluation would otherwise cost far more than training.
        limit = min(STEP_LIMIT, max(5000, run.steps // run.envs))
        seed = int(np.random.default_rng(run.seed).integers(2**30))  # the same episodes each time

        def evaluate(controller: Controller, abandon: Callable[[], bool]) -> Evaluation:
            policy = Policy(controller, stream.observations, stream.actions, self.config.env, trained_in)
            return play_episodes(policy, envs, run.eval_episodes, seed, limit=limit, abandon=abandon)

        with source.open(min(run.eval_episodes, PARALLEL_EPISODES)) as envs:
            if envs:
                require_matching_spaces(envs[0], source.name, stream.observations.space, stream.actions.space)
            yield evaluate if envs else None

    def _description(self) -> dict[str, Any]:
        return {
            "env": record_of(self.source),
            "eval_env": None if self._eval_source is self.source else record_of(self._eval_source),
            "options": to_options(self.config),
            "departures": presets.departures(self.config),
            "versions": library_versions(),
        }

    def _introduction(self, stream: EnvStream, agent: Agent) -> str:
        """What was understood, and what is about to happen."""
        config, run = self.config, self.config.run
        protocol = f"{run.envs} at once, action repeat {config.env.action_repeat}"
        protocol += f", sticky actions {config.env.sticky_actions}" if suite_of(self.source.env) == "atari" else ""
        kind = "DreamerV3" if config.optimism.optimism == "none" else "Optimistic DreamerV3"
        device = f"{config.learner.precision} on {jax.default_backend()}"
        prefill = config.learner.batch_steps + config.learner.sequence_length * run.envs
        pace = f"{run.train_ratio / config.learner.batch_steps:.3g} updates per step from about step {prefill:,}"
        when = "at the end" if self._eval_every >= run.steps else f"every {self._eval_every:,} steps"
        lines = {
            "environment": f"{self.source.name}, {protocol}",
            "observations": stream.observations.layout,
            "actions": stream.actions.layout,
            "agent": f"{kind}, {count_parameters(agent):,} parameters, {device}",
            "schedule": f"{run.steps:,} steps, {pace}",
            "evaluation": f"{run.eval_episodes} episodes {when}" if run.eval_episodes else "off",
            "folder": self.folder.path,
        }
        if run.preset:
            changes = [f"{name} {d['used']} (not {d['preset']})" for name, d in presets.departures(config).items()]
            lines["preset"] = run.preset + (f", except {', '.join(changes)}" if changes else "")
        return "\n".join(f"{label:<14}{text}" for label, text in lines.items())
