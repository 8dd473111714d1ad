"""Where a chat model's answer starts: after its template, and after any thought."""

import json
import re
from datetime import datetime
from typing import Any

# Some templates print today's date, which would change a model's answers every day.
DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TAG = r"[\w:]*(?:think|thought|reason)\w*"
_OPENING = rf"<{_TAG}>|\[THINK\]|<\|channel>(?:thought)?"
_OPEN_THOUGHT = re.compile(rf"({_OPENING})\s*$")
# The chat template may have opened a reply's thought, and the output limit may have cut it.
_THOUGHT = re.compile(
    r".*(?:</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)\s*"
    r"|\s*(?:<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|<\|channel\|?>).*",
    re.DOTALL,
)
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
    if opened := _OPEN_THOUGHT.search(after):
        if re.fullmatch(f"<{_TAG}>", opened[1]):  # DeepSeek-R1, QwQ
            return before, f"{after}\n</{opened[1][1:]}\n\n"
        return before, after[: opened.start()] + empty_thought(opened[1])
    if "<|channel|>final<|message|>" in tokenizer.get_chat_template() and "<|channel|>" not in after:  # gpt-oss
        return before, f"{after}<|channel|>final<|message|>"
    return before, after


def empty_thought(reply: str) -> str:
    """If a reply starts by opening a thought, the empty one that makes the model go straight to its answer."""
    opened = re.match(_OPENING, reply.lstrip())
    if opened is None:
        return ""
    if opened[0] == "[THINK]":  # Ministral
        return "[THINK][/THINK]"
    if opened[0].startswith("<|channel>"):  # Gemma 4
        return "<|channel>thought\n<channel|>"
    return f"{opened[0]}\n\n</{opened[0][1:]}\n\n"


def without_thought(reply: str) -> str:
    """What follows the reply's thought is its answer. Nothing follows a thought that never ends."""
    return reply[thought.end() :] if (thought := _THOUGHT.match(reply)) else reply
