"""Why a run does not learn, is slow or has ended, and what to do about it. All are pure functions of its metrics."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rollmesh.config import Config
from rollmesh.config.combinations import COMPARING
from rollmesh.errors import CannotHeal, Disagreement, Outage
from rollmesh.utils.redaction import describe

Row = Mapping[str, Any]

WINDOW = 3
"""A symptom counts once this many steps in a row have it, or all steps of a shorter run."""
SOLVED = 0.75
"""Above this success rate, equal rewards and low entropy are signs of a task that has been learned."""
SHORT_ANSWER = 4
"""A limit of so few tokens asks for a single word, and cuts every reply on purpose."""
MIN_SLOW_SECONDS = 1.0

_OUT_OF_MEMORY = re.compile(
    r"out of (GPU )?memory|MemoryError|can(no|')t allocate memory|low on memory|no available memory", re.IGNORECASE
)

_REMEDIES = {
    "all_rewards_zero": "Check with `rollmesh play` that a good reply is paid. Then give data.demos with "
    "imitation.warmup_steps, or a teacher.path; start from easier items; or pay for progress.",
    "no_reward_variance": "Where successes are rare, give data.demos with imitation.warmup_steps. Where entropy has "
    "fallen, lower optim.lr. Else raise rollout.temperature, or pay for progress. --config scarce spends fewer "
    "episodes on each equal group.",
    "different_starts": "Make the environment's reset follow its seed, or use algorithm.name=ppo or reinforce_pp, "
    "which compare no episodes. If only a clock or an id differs, give the observation a state_key.",
    "invalid_actions": "Read the replies in `rollmesh view`. Show the format in the system prompt, or start each reply "
    "with the task's reply_prefix.",
    "turn_limit": "Raise the task's max_turns, or check with `rollmesh play` that the environment ever says `done`.",
    "time_limit": "Raise the task's timeouts.episode, or find the slow steps with `rollmesh trace`.",
    "dropped_by_replies": "Read those faults in `rollmesh view`. Make the environment or the reward score such "
    "replies; for crashes and timeouts, the task's on_crash=fail does that.",
    "cut_replies": "Raise max_tokens, and model.max_context if the context is full; or ask for shorter replies.",
    "entropy_collapse": "Start from an earlier checkpoint with a lower optim.lr, a higher algorithm.clip_high, or some "
    "algorithm.entropy_coef or kl.coef.",
    "growing_logprob_gap": "Lower optim.lr, take any quantization out of engine.vllm, or set model.dtype=float32. Past "
    "learner.max_logprob_gap the run stops.",
    "out_of_memory": "`rollmesh plan` prints the settings that fit. For the Learner, set "
    "learner.gradient_checkpointing=true, add learner.workers or use LoRA (model.lora_rank). For the Policy, change "
    "engine.gpu_memory_utilization or engine.cache_gib, or lower model.max_context. For a host, lower a task's "
    "max_concurrent or images.max_side.",
    "time_waiting": "Add machines or raise the task's max_concurrent; or let other jobs that share them finish.",
    "time_environment": "Set rollout.max_staleness=1 or more to train while environments work, and play more episodes "
    "at once. `rollmesh trace` shows which calls are slow.",
    "time_publishing": "Train with LoRA (model.lora_rank), or put more groups in a step.",
    "outage": "Check the endpoint with `rollmesh doctor`, then run the same command to resume. faults.patience sets "
    "how long a run waits.",
    "disagreement": "Run the same command to resume with fresh replicas. If it recurs, compare with "
    "engine.name=transformers or model.dtype=float32.",
    "cannot_heal": "Read logs/ in the run folder for why the part is lost. The same command resumes, with every "
    "finished episode. faults.restarts and cluster.start_timeout set how long a run goes on trying.",
    "error": "Read traceback.txt and logs/ in the run folder. The same command resumes, with every finished episode.",
}


class Diagnosis(NamedTuple):
    name: str
    message: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.name]


def out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


def of_error(error: BaseException) -> Diagnosis:
    message = describe(error)
    names = {Outage: "outage", Disagreement: "disagreement", CannotHeal: "cannot_heal"}
    name = next((name for kind, name in names.items() if isinstance(error, kind)), "error")
    return Diagnosis("out_of_memory" if out_of_memory(message) else name, message)


def of_steps(rows: Sequence[Row], config: Config, steps: int) -> list[Diagnosis]:
    """What holds now, in a training run of so many `steps`."""

    def played(rows: Iterable[Row], most: int) -> list[Row]:
        own = (row for row in rows if "time/step" in row and not config.only_imitates(row.get("step", 1)))
        return list(itertools.islice(own, most))

    if config.algorithm.name == "sft":
        return []
    rows, recent = played(rows, 2 * WINDOW), _Steps(played(reversed(rows), WINDOW)[::-1])
    found = []
    if count := recent.total("rollout/out_of_memory"):
        found.append(Diagnosis("out_of_memory", f"{count:g} recent attempt(s) failed for lack of memory"))
    if count := recent.total("rollout/dropped_by_replies"):
        escaped = f"{count:g} recent episode(s) failed each time at the same replies, and so escaped their score"
        found.append(Diagnosis("dropped_by_replies", escaped))
    if (count := recent.total("rollout/different_starts")) and config.algorithm.name in COMPARING:
        message = f"the episodes of {count:g} recent group(s) got different first observations from one seed"
        found.append(Diagnosis("different_starts", message))
    if rows and len(rows) >= min(WINDOW, steps):
        found += [*_rewards(recent, config), *_replies(recent), *_slowness(recent)]
    if len(rows) > WINDOW:
        found += _drift(_Steps(rows[:-WINDOW][:WINDOW]), recent)
    return found


class TimeTally:
    """The steps' wall time, by activity. The wait for a batch is split as its episodes spent their time."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("waiting", "environment", "generating", "updating", "publishing"), 0.0)
        self._total = 0.0

    def add(self, row: Row) -> None:
        seconds = self._seconds
        phases = {name: row.get(f"time/episode_{name}", 0) for name in ("waiting", "environment", "generating")}
        for name, part in phases.items():
            seconds[name] += part and row["time/collect"] * part / sum(phases.values())
        seconds["generating"] += row.get("time/probe", 0)
        seconds["updating"] += row.get("time/read", 0) + row.get("time/update", 0)
        seconds["publishing"] += row.get("time/publish", 0)
        self._total += row.get("time/step") or 0

    def shares(self) -> dict[str, float]:
        return {name: round(part / self._total, 4) for name, part in self._seconds.items()} if self._total else {}


def time_shares(rows: Sequence[Row]) -> dict[str, float]:
    tally = TimeTally()
    for row in rows:
        tally.add(row)
    return tally.shares()


class _Steps(NamedTuple):
    rows: Sequence[Row]

    def all(self, key: str, holds: Callable[[float], bool]) -> bool:
        return all(row.get(key) is not None and holds(row[key]) for row in self.rows)

    def total(self, key: str) -> float:
        return sum(row.get(key) or 0 for row in self.rows)

    def mean(self, key: str) -> float:
        return statistics.fmean([row[key] for row in self.rows if row.get(key) is not None] or [0])

    @property
    def unsolved(self) -> bool:
        return self.mean("train/success_rate") < SOLVED


def _rewards(recent: _Steps, config: Config) -> Iterator[Diagnosis]:
    # With a critic, a baseline wider than the group or none, it still learns from differences between groups.
    reward = config.reward
    if config.algorithm.name == "distill":
        return
    taught = config.teacher.path or recent.total("train/imitated_tokens")  # then equal groups are no standstill
    within_groups = config.algorithm.name in COMPARING and reward.grouping == "group" and reward.normalize != "identity"
    if recent.all("train/reward_max", lambda top: top == 0) and recent.all("train/reward_std", lambda std: std == 0):
        yield Diagnosis("all_rewards_zero", "every episode's reward was 0, so there is nothing to learn from")
    elif recent.unsolved and not (config.dry_run or taught):
        if within_groups and recent.all("train/varied_groups", lambda share: share < 0.1):
            equal = 1 - recent.mean("train/varied_groups")
            yield Diagnosis("no_reward_variance", f"in {equal:.0%} of groups all episodes scored alike: no gradient")
        elif not within_groups and recent.all("train/reward_std", lambda std: std == 0):
            yield Diagnosis("no_reward_variance", "all episodes of a step scored alike")


def _replies(recent: _Steps) -> Iterator[Diagnosis]:
    if invalid := recent.all("rollout/valid_actions", lambda share: share < 0.5):
        share = 1 - recent.mean("rollout/valid_actions")
        yield Diagnosis("invalid_actions", f"{share:.0%} of replies were no action that the environment knows")
    if (
        recent.all("rollout/at_turn_limit", lambda share: share >= 0.99)
        and recent.all("rollout/episode_length", lambda turns: turns > 1)
        and recent.unsolved
    ):
        yield Diagnosis("turn_limit", "every episode was ended by the turn limit")
    if (share := recent.mean("rollout/at_time_limit")) >= 0.1:
        yield Diagnosis("time_limit", f"{share:.0%} of episodes were ended by the time limit")
    key = "rollout/cut_replies" if invalid else "rollout/long_cut_replies"
    if recent.all(key, lambda share: share >= 0.25):
        yield Diagnosis("cut_replies", f"{recent.mean(key):.0%} of replies ran into a token limit")


def _drift(early: _Steps, recent: _Steps) -> Iterator[Diagnosis]:
    key = "train/entropy"
    if recent.unsolved and recent.all(key, lambda entropy: entropy < 0.1 * early.mean(key)):
        change = f"from {early.mean(key):.2g} to {recent.mean(key):.2g}"
        yield Diagnosis("entropy_collapse", f"entropy fell {change} before the task was solved")
    key = "train/logprob_gap"
    if early.mean(key) and recent.all(key, lambda gap: gap > max(3 * early.mean(key), 1e-4)):  # less is rounding
        change = f"from {early.mean(key):.1e} to {recent.mean(key):.1e}"
        yield Diagnosis("growing_logprob_gap", f"the gap between sampler and learner grew {change}")


def _slowness(recent: _Steps) -> Iterator[Diagnosis]:
    """Generating and updating are the work that is paid for. The rest leaves GPUs idle; but a dry run has none."""
    learning = all("time/update" in row for row in recent.rows)
    if not (learning and recent.all("time/step", lambda seconds: seconds >= MIN_SLOW_SECONDS)):
        return
    shares = [time_shares([row]) for row in recent.rows]
    for name, limit, doing in (
        ("waiting", 0.5, "waiting for a machine or a place to play"),
        ("environment", 0.5, "in the environments"),
        ("publishing", 0.4, "publishing weights"),
    ):
        if all(share[name] > limit for share in shares):
            yield Diagnosis(f"time_{name}", f"{time_shares(recent.rows)[name]:.0%} of a step is spent {doing}")
