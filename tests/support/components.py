"""Episodes with components and lists of messages, and a run folder that holds them."""

import PIL.Image

from rollmesh.config.schema import Images
from rollmesh.driver.metrics import batch_metrics, eval_metrics, totals
from rollmesh.harness.images import prepare_image
from rollmesh.store.folder import RunFolder
from rollmesh.types import Call, Episode, Group, GroupSpec, Observation, Outcome, ResetResult, Stop, Turn
from tests.support.rig import configure

MARKUP = '<img src=x onerror="document.title = `ran`">'
PICTURES = [
    prepare_image(PIL.Image.new("RGB", (96, 48), colour), Images.model_construct(max_side=None))
    for colour in ("red", "green", "blue")
]


def few_shot_episode(exact):
    """One example comes before the question, and the first reply calls two tools. Only a success has `brief`."""
    red, green, blue = PICTURES
    example = Observation("Which colour?", [red]), Observation("Crimson.", role="assistant")
    first_result = Observation(f"First result {MARKUP}", [green], role="tool")
    called = Outcome(Observation("Second result", role="tool", earlier=[first_result]), components={"calls": 2.0})
    answered = Outcome(Observation(""), done=True, info={"pointer": [[0.5, 0.5]]}, components={"calls": 0.5})
    scores = {"exact": exact, "v1.2/success_rate": 7.0, MARKUP: 3.0} | ({"brief": 0.25} if exact else {})
    verdict = Observation("Scored.", earlier=[Observation("The judge's sketch", [blue])])
    final = Outcome(verdict, exact, success=bool(exact), components=scores)
    calls = (Call(None, 0, (1,), (2,), (-0.5,), 0, 1.0),) * 2
    turns = Turn("I call both.", called), Turn("Teal.", answered)
    return Episode(ResetResult(Observation("And this?", earlier=example), "Be brief."), calls, turns, Stop.DONE, final)


def few_shot_run(path, tasks=("quiz",), steps=1):
    """Each step trains on a success and a failure of each task, and evaluates the same."""
    groups = [Group(GroupSpec(task, 0, 0, 2, 1, 1.0), (few_shot_episode(1.0), few_shot_episode(0.0))) for task in tasks]
    folder, config = RunFolder(path), configure(f"run.dir={path}")
    with folder.claimed("train", config):
        folder.write_config(config)
        for step in range(1, steps + 1):
            for side in ("train", "eval"):
                folder.write_episodes(side, step, groups, None)
            folder.record(step, batch_metrics(groups) | eval_metrics(groups))
        folder.write_summary({"status": "finished", **totals(folder.rows, training=True)})
    return folder
