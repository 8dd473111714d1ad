"""A chat model's messages are read from the user's file, given examples as turns, and filled with a row's text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.chat import ChatLM, Messages
from promptopt.models.model import Input, Segment, TaskLM
from promptopt.prompts.instructions import either
from promptopt.prompts.prompt import Prompt, Template

ROLES = ("system", "developer", "user", "assistant")
SLOT = "{text}"
# Exports hold this template, which says only that the opening words follow the text.
TEMPLATE = Template.parse("{text} {prompt} {mask}")


def read_messages(path: Path) -> list[dict[str, str]]:
    """Read a list of roles and contents, or a request that has one. `{{text}}` becomes `{text}`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Could not read task.messages, {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"task.messages must be a JSON file, and {path} is not: {error}.") from error
    listed = content.get("messages") if isinstance(content, dict) else content
    if not (isinstance(listed, list) and listed and all(isinstance(each, dict) for each in listed)):
        raise UserError(f'{path} needs a list of messages, such as [{{"role": "user", "content": "{SLOT}"}}].')
    messages = []
    for number, message in enumerate(listed, 1):
        role = str(message.get("role")).strip().lower()
        if role not in ROLES:
            raise UserError(f"Message {number} of {path} has the role {role!r}. Expected: {', '.join(ROLES)}.")
        if not isinstance(text := message.get("content"), str):
            raise UserError(f"Message {number} of {path} needs a `content` that is one string.")
        messages.append({"role": role, "content": text.replace("{{text}}", SLOT).replace("{{ text }}", SLOT)})
    if not any(SLOT in message["content"] for message in messages):
        raise UserError(f"No message in {path} has a slot for the text. Put {SLOT} where it goes.")
    if messages[-1]["role"] != "user":
        raise UserError(f"The last message in {path} must be the user's. Remove those after it.")
    return messages


def default_messages(
    lm: TaskLM, request: str | None, replies: Mapping[str, str], described: Mapping[str, str]
) -> Messages:
    """Write a system prompt from the labels and their descriptions, after the user's own `request`."""
    if any(SLOT in text for text in [request or "", *described.values()]):
        raise UserError(f"prompt.init or a description holds {SLOT}. To place the text yourself, set task.messages.")
    lines = [f"Classify the text as {either(list(replies.values()), 'or')}. Answer with the label only."]
    lines += [f"{replies[label]}: {text}" for label, text in described.items()]
    instruction = "\n".join(filter(None, [request, *lines]))
    try:
        return Conversation.of(lm, [message("system", instruction), message("user", SLOT)]).messages
    except UserError:  # Some chat templates have no system role.
        return [message("user", f"{instruction}\n\n{SLOT}")]


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def with_turns(messages: Messages, turns: Sequence[tuple[str, str]]) -> Messages:
    """Add a turn for each text and its reply, worded as the message that asks about a row."""
    at = next(index for index, each in enumerate(messages) if SLOT in each["content"])
    added = []
    for text, reply in turns:
        added += [message("user", messages[at]["content"].replace(SLOT, text)), message("assistant", reply)]
    return [*messages[:at], *added, *messages[at:]]


def instruction_of(messages: Messages) -> str:
    """Return the first message if it is an instruction, which is a system prompt without the text."""
    first = messages[0]
    return first["content"] if first["role"] in ("system", "developer") and SLOT not in first["content"] else ""


def with_instruction(messages: Messages, text: str) -> Messages:
    if instruction_of(messages):
        return [message(messages[0]["role"], text), *messages[1:]]
    return [message("system", text), *messages] if text else messages


@dataclass(frozen=True)
class Conversation:
    """These messages have been through a chat template, once to ask for a reply, and once to continue one."""

    messages: Messages = field(compare=False)
    asking: Input
    continuing: Input
    # Many templates trim each message, and so the text at either end of one.
    trims: bool

    @staticmethod
    def of(lm: TaskLM | None, messages: Messages) -> "Conversation":
        if not (isinstance(lm, ChatLM) and lm.can.chat):
            raise UserError("The task LM is no chat model. Try task_lm=smollm2-instruct, or another prompt.style.")
        laid_out = []
        for listed in (messages, [*messages, message("assistant", "")]):
            around, trims = lm.around_messages(listed)
            segments = []
            for before, each in zip(around, listed, strict=False):
                first, *rest = (each["content"].strip() if trims else each["content"]).split(SLOT)
                segments += [Segment("template", before), Segment("prompt", first)]
                segments += [part for text in rest for part in (Segment("text"), Segment("prompt", text))]
            segments.append(Segment("template", around[-1]))
            laid_out.append(tuple(each for each in segments if each.text or each.role == "text"))
        asking, continuing = laid_out
        return Conversation(messages, asking, continuing, trims)

    def opening_with(self, words: str) -> "ChatPrompt":
        return ChatPrompt(words, TEMPLATE, self, words)

    def named(self, instruction: str) -> "ChatPrompt":
        """In generation, a prompt is known by the instruction that its messages hold."""
        return ChatPrompt(instruction, TEMPLATE, self, "")


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    """It is a conversation, and any words that open the assistant's reply."""

    conversation: Conversation
    opening: str

    def render(self, row: Example) -> Input:
        layout = self.conversation.continuing if self.opening else self.conversation.asking
        segments = []
        for index, segment in enumerate(layout):
            text = row.fields["text"]
            if segment.role == "text" and self.conversation.trims:
                text = text.lstrip() if layout[index - 1].role == "template" else text
                text = text.rstrip() if layout[index + 1].role == "template" else text
            segments.append(Segment("text", text) if segment.role == "text" else segment)
        return (*segments, *([Segment("prompt", self.opening)] if self.opening else []), Segment("answer"))
