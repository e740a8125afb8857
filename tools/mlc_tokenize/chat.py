"""Renders a conversation with the model's chat template, and finds the assistant's turns in it.

The text is the template's own for the whole conversation. A turn starts where the generation prompt
for the messages before it ends, and runs through the first token that ends a turn. Nothing here
knows a template: what one does is learned by rendering marks with it.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .messages import Message, shared_length, trained_turns, with_decoded_arguments
from .model import Model
from .problems import BadRecord, Problem

MARK, NEXT_MARK = "MlcMarkOne", "MlcMarkTwo"  # no template trims or escapes them
LAST_WORD = re.compile(r"(\w+)\W*$")
TAG = re.compile(r"</?\w+>")

Span = tuple[int, int]  # of characters
Variables = dict[str, Any]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Template:
    def __init__(self, model: Model) -> None:
        self.tokenizer = model.tokenizer
        self.source = str(self.tokenizer.chat_template)
        self.added = any_of(self.tokenizer.get_added_vocab())
        self.declared = any_of(model.stops)
        try:
            self.opening = self.render([said("user", MARK)], {}, True).rpartition(MARK)[2].strip()
            last, before_user = self.ending(None), self.ending("user")
        except BadRecord as cause:
            raise Problem(f"even for a question and its answer, {cause}") from None
        if not (last or before_user):
            raise Problem(
                "the chat template ends a turn with no token of this tokenizer, so generation"
                " could not stop. Give --chat-template one that writes {{ eos_token }} there"
            )
        try:
            before_tool = self.ending("tool")
        except BadRecord:
            before_tool = None
        # Some templates close no turn: the marker of the next role ends it.
        self.markers = None if last else (before_user or "", before_tool or before_user or "")
        self.stops = {*model.stops, *filter(None, [last, before_user, before_tool])}
        self.stop = any_of(self.stops)

    def render(self, messages: list[Message], variables: Variables, prompt: bool = False) -> str:
        settings = variables | {
            "chat_template": None,
            "tokenize": False,
            "add_generation_prompt": prompt,
        }
        try:
            return str(self.tokenizer.apply_chat_template(messages, **settings))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template fails: {error}") from None

    def ending(self, next_role: str | None) -> str | None:
        """The token that ends an answer, when that role follows it."""
        messages = [said("user", "Hello"), said("assistant", MARK)]
        text = self.render(messages + ([said(next_role, NEXT_MARK)] if next_role else []), {})
        after = text.rpartition(MARK)[2].partition(NEXT_MARK)[0]
        found, first = self.declared.search(after), self.added.search(after)
        # A template may close the turn, and then the document.
        if found and first and not next_role and first[0] == self.ending("user"):
            return first[0]
        return token[0] if (token := found or first) else None

    @cached_property
    def takes_text_arguments(self) -> bool:
        """OpenAI keeps a call's arguments as JSON text, which many templates would quote again."""
        function = {"name": "f", "arguments": f'{{"{MARK}":1}}'}
        call = {"id": "123456789", "type": "function", "function": function}
        messages = [said("user", "Hello"), said("assistant", "") | {"tool_calls": [call]}]
        try:
            return function["arguments"] in self.render(messages, {})
        except BadRecord:
            return False

    def start(self, text: str, messages: list[Message], turn: int, variables: Variables) -> int:
        prompt = self.render(messages[:turn], variables, True)
        if text.startswith(prompt):
            return len(prompt)
        # The template writes a message in another way once more follow it. So only what comes
        # after the previous message is compared, and the place is counted from the end.
        marked = [*messages[: turn - 1], messages[turn - 1] | {"content": MARK}]
        _, found, tail = self.render(marked, variables, True).rpartition(MARK)
        rest = self.render(marked + messages[turn:], variables).rpartition(MARK)[2]
        if not found or not text.endswith(rest):
            raise BadRecord(f"cannot tell where the chat template starts message {turn + 1}")
        shared = shared_length(tail, rest)
        for token in self.added.finditer(tail):
            if token.start() < shared < token.end():
                shared = token.start()
        return len(text) - len(rest) + shared

    def without_stop(self, message: Message, number: int) -> Message:
        """An answer may come with its end token, which the template would write a second time."""
        content = message["content"]
        if message["role"] != "assistant" or not (stop := self.stop.search(content)):
            return message
        if self.stop.sub("", content[stop.start() :]).strip():
            raise BadRecord(f"message {number} goes on after {stop[0]}, where generation stops")
        return message | {"content": content[: stop.start()]}

    def is_written(self, text: str, messages: list[Message], i: int, variables: Variables) -> bool:
        if messages[i]["content"].strip() in text:
            return True
        marked = [*messages[:i], messages[i] | {"content": MARK}, *messages[i + 1 :]]
        return MARK in self.render(marked, variables)

    def check_prompts(self, text: str, messages: list[Message], variables: Variables) -> set[str]:
        """Refuses a conversation that the template cannot write. Returns notes on lesser losses."""
        advice = "give --chat-template one that writes them"
        if any(tool["function"]["name"] not in text for tool in variables.get("tools", [])):
            raise BadRecord(f"the chat template leaves out tools; {advice}")
        notes = {f"the chat template has no {key!r}" for key in variables if key not in self.source}
        for i, message in enumerate(messages):
            role = message["role"]
            if role != "assistant" and not self.is_written(text, messages, i, variables):
                if role != "system":
                    raise BadRecord(f"the chat template leaves out {role} messages; {advice}")
                notes.add("the chat template leaves out the system message")
            unknown = (key for key in message if key not in self.source and role != "tool")
            notes.update(f"the chat template has no {key!r}" for key in unknown)
        return notes

    @staticmethod
    def check_turn(written: str, message: Message, number: int) -> set[str]:
        content, calls = message["content"], message.get("tool_calls", [])
        if any(call["function"]["name"] not in written for call in calls):
            raise BadRecord(
                "the chat template leaves out tool calls; give --chat-template one that writes them"
            )
        if not calls and (word := LAST_WORD.search(content[-64:])) and word[1] not in written:
            raise BadRecord(f"the chat template does not write message {number} as one turn")
        parts = [*TAG.split(content), str(message.get("reasoning_content", ""))]
        if all(part.strip() in written for part in parts):
            return set()
        return {"the chat template leaves out part of a turn, such as earlier reasoning"}

    def apply(self, given: list[Message], variables: Variables) -> tuple[str, list[Span], set[str]]:
        """The text, the spans to train on, and notes on what the template left out."""
        messages = [
            self.without_stop({key: value for key, value in m.items() if key != "weight"}, number)
            for number, m in enumerate(given, 1)
        ]
        if not self.takes_text_arguments:
            messages = [with_decoded_arguments(message) for message in messages]
        text = self.render(messages, variables)
        notes = self.check_prompts(text, messages, variables)
        if self.markers and messages[-1]["role"] == "assistant":
            text += self.markers["tool_calls" in messages[-1]]
        spans = []
        for turn in trained_turns(given):
            if turn == 0:
                notes.add("a turn that opens a conversation has no prompt, and is not trained on")
                continue
            start = self.start(text, messages, turn, variables)
            if not (stop := self.stop.search(text, start)):
                raise BadRecord(f"the chat template ends message {turn + 1} with no token")
            notes |= self.check_turn(text[start : stop.end()], messages[turn], turn + 1)
            spans.append((start, stop.end()))
        return text, spans, notes
