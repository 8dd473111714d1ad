"""A chat template as the text before and after one user's message, up to where the answer itself starts."""

import json
import re
from datetime import datetime
from typing import Any

# Some templates print today's date, which would change a model's answers every day.
DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_OPEN_THOUGHT = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")
_MESSAGE = "\ufdd3"


def around_a_message(tokenizer: Any) -> tuple[str, str]:
    """It raises ValueError or jinja2's TemplateError for a template that cannot be used."""
    before, after = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE}],
        tokenize=False,
        add_generation_prompt=True,
        chat_template=_TODAY.sub(lambda call: json.dumps(DATE.strftime(call[2])), tokenizer.get_chat_template()),
        # Templates differ in what they call this switch.
        enable_thinking=False,
        thinking=False,
    ).split(_MESSAGE)
    if opened := _OPEN_THOUGHT.search(after):  # DeepSeek-R1, QwQ
        return before, f"{after}\n</{opened[1]}>\n\n"
    if "<|channel|>final<|message|>" in tokenizer.get_chat_template() and "<|channel|>" not in after:  # gpt-oss
        return before, f"{after}<|channel|>final<|message|>"
    return before, after


def empty_thought(reply: str) -> str:
    """If a reply starts by opening a thought, the empty one that makes the model go straight to its answer."""
    opened = _OPEN_THOUGHT.match(reply.lstrip().partition(">")[0] + ">")
    return f"<{opened[1]}>\n\n</{opened[1]}>\n\n" if opened else ""
