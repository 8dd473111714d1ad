"""How many queries the learner needs to reach random sampling's final score, on a reward that needs no task LM.

    python scripts/benchmarks/custom_reward.py [--seeds 3]

Random sampling gets the default budget, and the learner whole runs with a part of it.
"""

import argparse
import tempfile
from pathlib import Path

from promptopt import optimize
from promptopt.runs.folder import RunFolder
from promptopt.search.budget import TWO_CLASS_QUERIES

REWARD = f"{Path(__file__).parents[2] / 'docs' / 'examples' / 'rewards.py'}:letters"
# Each learner, and the number by which its budget is divided.
RUNS = (("sql", 8), ("sql", 4), ("random", 1))


def score(settings: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        optimize(None, settings={"task": "custom", "task.reward": REWARD, "run.dir": folder} | settings, progress=False)
        return RunFolder(Path(folder)).result().candidates[0].reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for learner, divisor in RUNS:
        given = {"learner": learner, "budget.queries": TWO_CLASS_QUERIES // divisor}
        scores = [score(given | {"seed": seed}) for seed in range(arguments.seeds)]
        print(f"learner={learner}, {given['budget.queries']:,} queries: {scores}", flush=True)


if __name__ == "__main__":
    main()
