"""A reward file in verl's form, for GSM8K rows whose prompt asks for a last line such as "#### 72".

    python jobs/grpo.py data.train_files=train.parquet data.val_files=test.parquet \\
        custom_reward_function.path=examples/gsm8k_reward.py
"""

import re

LAST_LINE = re.compile(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)\.?\s*\Z")


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> dict:
    """`acc` is for the right answer, and `form` for giving any number as was asked."""
    match = LAST_LINE.search(solution_str)
    right = bool(match) and float(match[1].replace(",", "")) == float(ground_truth.replace(",", ""))
    return {"score": right + 0.2 * bool(match), "acc": right, "form": bool(match)}
