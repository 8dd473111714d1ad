"""For speed.py, which runs this on a checkout of e2b27d9: score the steps on standard input, exactly and in fp32."""

import json
import sys
import time

from promptopt.tasks.classification.plan import plan_classification
from promptopt.tasks.classification.question import LabelScores

from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.prompts.prompt import Prompt
from promptopt.workflows.splits import read_splits


def main() -> None:
    given = json.load(sys.stdin)
    settings = compose(given["settings"] | {"task.words": "names", "task.verbalizer": "words"})
    plan = plan_classification(settings, read_splits(settings).splits.labels)
    with plan.lm.load(plan.max_length, None) as lm:
        question, timed = LabelScores(lm, plan.options.given), []
        for step in given["steps"]:
            pairs = [(Prompt(text, plan.template), Example(fields, "")) for text, fields in step]
            started = time.process_time()
            replies = question(pairs)
            timed.append((time.process_time() - started, replies.tolist()))
    print(json.dumps(timed))


if __name__ == "__main__":
    main()
