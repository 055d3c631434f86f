from rollmesh.driver.totals import RunningTotals


def row(step, reward):
    counts = {"rollout/episodes": 2, "rollout/faults": 1, "rollout/dropped": 0}
    return {"step": step, **counts, "train/reward_mean": reward, "train/success_rate": 0}


def test_a_row_is_read_again_only_while_it_is_the_last_or_after_the_run_went_back():
    totals, rows = RunningTotals(training=True), [row(1, 1.0), row(2, 0.0)]
    assert totals.of(rows).figures()["reward_mean"] == 0.5
    rows[0].clear()
    rows[1] |= {"eval/a/episodes": 4, "eval/a/faults": 3, "eval/a/dropped": 0}
    rows.append(row(3, 2.0))
    found = totals.of(rows).figures()
    assert (found["reward_mean"], found["episodes"], found["faults"], found["eval"]["a"]["step"]) == (1.0, 6, 6, 2)
    assert totals.of([row(1, 5.0)]).figures()["reward_mean"] == 5.0
