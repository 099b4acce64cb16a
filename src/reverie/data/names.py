"""Recognising what a column or a key holds from its name."""

import re
from collections.abc import Mapping, Sequence

from reverie.core.options import suggestion
from reverie.data.config import Role
from reverie.errors import ReverieError

# Where several names of one role are present, the earliest here is taken.
SCALARS: dict[Role, str] = {
    "rewards": "next_reward rewards reward rews rew r",
    "terminated": "next_terminated terminated terminations termination terminateds terminals terminal is_terminal "
    "is_terminated term",
    "truncated": "next_truncated truncated truncations truncation truncateds timeouts timeout is_truncated "
    "time_limit_truncated trunc",
    "done": "next_done episode_terminals done dones dones_float is_done is_last episode_end episode_done",
    "continues": "not_done not_dones masks nonterminal nonterminals",
    "first": "episode_starts episode_start is_first first",
    "episode": "episode episodes episode_id episode_ids episode_index episode_idx episode_number episode_num eps_id "
    "ep ep_id trajectory trajectory_id traj traj_id",
    "stream": "env_id env_index env_idx env worker_id stream",
    "time": "step steps step_id step_index timestep time_step frame_index time timestamp t",
}
EARLIER_OBSERVATIONS = ["old", "old_obs", "prev_obs", "prev_state"]
OBSERVATIONS = ["observations", "observation", "obs", "states", "state", "o", "s"]
ACTIONS = ["actions", "action", "acts", "act", "control", "a", "u"]
BOOKKEEPING = re.compile(
    r"(^|_)(unnamed|index|id|seed|infos?|returns?|value|prob|probs|logp|logits?|mask|success|timestamp|date|reward|epoch|iteration)(_|$)|^$"
)
"""Names that are taken for neither an observation nor an action."""


def normalised(name: object) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name)).lower()))


def entries(names: Mapping[str, str], prefixes: Sequence[str]) -> list[str]:
    """The columns of a vector: `obs` alone, else `obs_0, obs_1, …` by number, else `obs_x, obs_y, …` as they come."""
    for prefix in prefixes:
        if whole := [name for name, plain in names.items() if plain == prefix]:
            return whole
        matches = {name: re.fullmatch(rf"{prefix}_?(\d+)", plain) for name, plain in names.items()}
        if numbers := {name: int(match[1]) for name, match in matches.items() if match}:
            return sorted(numbers, key=numbers.__getitem__)
        named = [name for name, plain in names.items() if plain.startswith(f"{prefix}_")]
        if len(prefix) > 1 and (named := [name for name in named if not BOOKKEEPING.search(names[name])]):
            return named
    return []


def without_next(plain: str) -> str | None:
    """`obs_0` for `next_obs_0`, `obs_next_0` or `new_obs_0`. None for a name that has no such mark."""
    unmarked = re.sub(r"^(next|new)_|_next(?=_|\d|$)", "", plain)
    return unmarked if unmarked != plain else None


def recognise(
    columns: Sequence[str], declared: Mapping[Role, str | list[str]] | None, rest_are_observations: bool
) -> dict[Role, list[str]]:
    """The columns of each role that is present. A declared name matches in any letter case."""
    free = {name: normalised(name) for name in columns}
    roles: dict[Role, list[str]] = {}

    def assign(role: Role, names: Sequence[str]) -> None:
        if role not in roles and names:
            roles[role] = list(names)
            for name in names:
                free.pop(name, None)

    spelled = {plain: name for name, plain in free.items()} | {name: name for name in columns}
    for role, wanted in (declared or {}).items():
        wanted = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name]
        roles[role] = [spelled.get(name) or spelled.get(normalised(name), name) for name in wanted]
        for name in roles[role]:
            free.pop(name, None)
    for role, known in SCALARS.items():
        assign(role, [name for spelling in known.split() for name, plain in free.items() if plain == spelling][:1])

    later = {name: unmarked for name, plain in free.items() if (unmarked := without_next(plain))}
    spare = {spelling for known in SCALARS.values() for spelling in known.split() if len(spelling) > 1}
    free = {name: plain for name, plain in free.items() if name not in later and plain not in spare}
    either = entries(free, ["a"]) and entries(free, ["u"])  # one of them is something else, such as an acceleration
    assign("actions", entries(free, ACTIONS[:-2] if either else ACTIONS))
    if "observations" not in roles and (earlier := entries(free, EARLIER_OBSERVATIONS)):
        assign("observations", earlier)
        assign("next_observations", entries(free, OBSERVATIONS))
    rest = [name for name, plain in free.items() if rest_are_observations and not BOOKKEEPING.search(plain)]
    found = entries(free, OBSERVATIONS)
    is_one_letter = len(found) == 1 and len(free[found[0]]) == 1  # such as s, beside v
    assign("observations", rest if rest and (is_one_letter or not found) else found)

    plains = [normalised(name) for name in roles.get("observations", ())]
    by_plain = {plain: name for name, plain in later.items()}
    if len(plains) == 1:  # obs and obs2
        by_plain |= {plain[:-1]: name for name, plain in free.items() if plain == f"{plains[0]}2"}
    paired = [by_plain[plain] for plain in plains if plain in by_plain]
    assign("next_observations", paired or entries(later, OBSERVATIONS))
    return {role: names for role, names in roles.items() if names}


def unused_note(roles: Mapping[Role, Sequence[str]], columns: Sequence[str]) -> tuple[str, ...]:
    used = {name for names in roles.values() for name in names}
    unused = [name for name in columns if name not in used and not re.match(r"Unnamed: \d|version$", name)]
    return (f"These are not used: {', '.join(unused)}. See --columns.",) if unused else ()


def require_roles(roles: Mapping[Role, Sequence[str]], columns: Sequence[str], source: str) -> None:
    listed = ", ".join(columns[:20]) + (", …" if len(columns) > 20 else "")
    for role, names in roles.items():
        for name in set(names) - set(columns):
            raise ReverieError(f"{source} has no '{name}' for {role}. {suggestion(name, columns, f'It has {listed}.')}")
        if role in SCALARS and len(names) > 1:
            raise ReverieError(f"{role} takes one column of {source}, not {len(names)}. Name one in --columns.")
    for required in ("observations", "actions"):
        if required not in roles:
            raise ReverieError(
                f"No {required} are recognised in {source}, which has: {listed or 'nothing'}. "
                f"Name them with --columns {required}=NAME,NAME."
            )
