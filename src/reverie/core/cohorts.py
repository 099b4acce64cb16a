"""Several runs whose updates are computed as one, which fills an accelerator that a small model leaves mostly idle.

Each run has a thread, and only one thread is ever awake. A run that reaches an update sleeps until all others have.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache, partial
from threading import Condition
from typing import Any

import jax
import jax.numpy as jnp

from reverie.core.compilation import compiled_in_place
from reverie.core.loops import unrolled

PATIENCE = 500
"""The updates for which runs that have ended are stood in for. After that the rest is compiled anew."""
_cohort: ContextVar[Cohort | None] = ContextVar("cohort", default=None)
_copied = jax.jit(partial(jax.tree.map, jnp.copy))


class SharedUpdate:
    """`compiled_in_place`, for an update that may join those of other runs."""

    def __init__(self, update: Callable[..., Any]) -> None:
        def for_all(states: list[Any], others: list[Any]) -> list[Any]:
            state, rest = jax.tree.map(lambda *xs: jnp.stack(xs), *zip(states, others, strict=True))
            with unrolled.set(1):  # or a GPU's compiler is still at work after ten minutes
                results = jax.vmap(update)(state, *rest)
            return [jax.tree.map(lambda x, index=index: x[index], results) for index in range(len(states))]

        self.alone, self.together = compiled_in_place(update), compiled_in_place(for_all)

    def __call__(self, *arguments: Any) -> Any:
        cohort = _cohort.get()
        return cohort.join(self, arguments) if cohort else self.alone(*arguments)

    def among(self, size: int, calls: Sequence[Any]) -> list[Any]:
        """Runs end a few updates apart. Copies take their places, which spares compiling for fewer than `size`."""
        if size == 1:
            return [self.alone(*arguments) for arguments in calls]
        state, *rest = calls[0]
        padded = [*calls, *((_copied(state), *rest) for _ in range(size - len(calls)))]
        return self.together([first for first, *_ in padded], [rest for _, *rest in padded])[: len(calls)]


def shared_update(update: Callable[..., Any], *settings: Any) -> SharedUpdate:
    """One for all runs of a process that have equal `settings`, so it is traced only once."""
    return _shared_update(update, *settings)


@lru_cache(maxsize=8)
def _shared_update(update: Callable[..., Any], *settings: Any) -> SharedUpdate:
    return SharedUpdate(partial(update, *settings))


class Cohort:
    def __init__(self, size: int) -> None:
        self._turn, self._members = Condition(), size
        self._waiting: list[tuple[SharedUpdate, Any, Future[Any]]] = []
        self._sizes: dict[Any, int] = {}
        self._padded = Counter[Any]()

    def run(self, member: Callable[[], Any]) -> None:
        with self._turn:
            _cohort.set(self)
            try:
                member()
            finally:
                self._members -= 1
                self._compute_if_ready()

    def join(self, update: SharedUpdate, arguments: Any) -> Any:
        self._waiting.append((update, arguments, result := Future[Any]()))
        self._compute_if_ready()
        self._turn.wait_for(result.done)
        return result.result()

    def _compute_if_ready(self) -> None:
        if len(self._waiting) < self._members:
            return
        alike = defaultdict(list)
        for update, arguments, result in self._waiting:
            leaves, structure = jax.tree.flatten(arguments)
            alike[update, structure, tuple(map(jnp.shape, leaves))].append((arguments, result))
        self._waiting = []
        for kind, calls in alike.items():
            every, futures = zip(*calls, strict=True)
            try:
                results = kind[0].among(self._size(kind, len(every)), every)
                for future, outcome in zip(futures, results, strict=True):
                    future.set_result(outcome)
            except Exception as error:
                for future in futures:
                    future.set_exception(error)
        self._turn.notify_all()

    def _size(self, kind: Any, present: int) -> int:
        self._padded[kind] += present < self._sizes.get(kind, 0)
        if present > self._sizes.get(kind, 0) or self._padded[kind] > PATIENCE:
            self._sizes[kind], self._padded[kind] = present, 0
        return self._sizes[kind]


def run_together(members: Sequence[Callable[[], Any]]) -> None:
    with ThreadPoolExecutor(len(members)) as threads:
        list(threads.map(Cohort(len(members)).run, members))
