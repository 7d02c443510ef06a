"""Tell reasoning and tool calls from the answer, as the text comes. What turns out to be neither stays text."""

import re
from collections.abc import Callable, Sequence

from everkernel.text._calls import gemma_call, harmony_call, json_calls, qwen_call
from everkernel.text._detokenizer import Stops
from everkernel.text._formats import CALL_TAGS, CHANNEL, END, GEMMA_QUOTE, MESSAGE, START, Format
from everkernel.text._results import ToolCall
from everkernel.text._tools import Toolbox


class Parser:
    """Takes all for the answer. The results pile up in `reasoning`, `answer` and `calls`, for the caller to take."""

    def __init__(self, stops: Sequence[str], tools: Toolbox) -> None:
        self.stops, self._tools = Stops(stops), tools
        self.reasoning = self.answer = ""
        self.calls: list[ToolCall] = []
        self.is_reasoning = self.has_called = False

    @property
    def is_done(self) -> bool:
        return self.stops.found or (self.has_called and not self._tools.parallel)

    def text(self, text: str) -> None:
        self._say(text)

    def marker(self, marker: str) -> bool:
        """False if it means nothing here, and is a token like any other."""
        return False

    def hidden(self, spelling: str) -> None:
        self.answer += self.stops.push(spelling, shown=False)

    def end(self) -> None:
        self.answer += self.stops.flush()

    def _say(self, text: str) -> None:
        self.answer += self.stops.push(text)

    def _call(self, read: Callable[[], list[ToolCall]], otherwise: str) -> None:
        try:
            self.calls += read()[: None if self._tools.parallel else 1]
            self.has_called = True
        except (ValueError, RecursionError):
            self._say(otherwise)


class TagParser(Parser):
    """Reasoning comes first, between two markers. A call stands between two others, or is the whole answer."""

    def __init__(self, stops: Sequence[str], tools: Toolbox, form: Format, is_reasoning: bool) -> None:
        super().__init__(stops, tools)
        self._format, self.is_reasoning = form, is_reasoning
        self._tags = CALL_TAGS.get(form.calls) if tools.callable else None
        self._skip = ""  # Letters that are left out if they come next.
        self._skipped = ""
        self._space = ""  # Left out if a marker comes next.
        self._has_begun = self._follows_call = False
        self._body: list[str] | None = None
        # The answer so far, while it may be a call.
        self._candidate: str | None = "" if tools.callable and form.calls == "json" else None
        self._is_call = False

    def text(self, text: str) -> None:
        while text and self._skip:
            if text[0] == self._skip[0]:
                self._skipped, self._skip, text = self._skipped + text[0], self._skip[1:], text[1:]
            else:
                self._skip, text = "", self._skipped.lstrip() + text
        if self._body is not None:
            self._body[-1] += text
        elif self.is_reasoning:
            self.reasoning += self._hold_space(text)
        elif self._candidate is not None:
            self._candidate += text
            self._judge_candidate(self._candidate)
        else:
            self._answer(text)

    def marker(self, marker: str) -> bool:
        thinking = self._format.thinking
        if self._body is not None:
            if marker == GEMMA_QUOTE:
                self._body.append("")
            elif self._tags and marker == self._tags[1]:
                self._end_call(self._body, marker)
            else:
                return False
        elif self.is_reasoning:
            if not (thinking and marker == thinking.close):
                return False
            self.is_reasoning, self._space, self._skip, self._skipped = False, "", thinking.gap, ""
        elif thinking and marker == thinking.open and not self._has_begun and not (self._candidate or "").strip():
            self.is_reasoning, self._space, self._skip, self._skipped = True, "", thinking.label, ""
        elif self._tags and marker == self._tags[0]:
            self._body, self._skip = [""], ""
        else:
            return False
        return True

    def end(self) -> None:
        if self._body is not None:
            self._end_call(self._body, "")
        elif candidate := self._candidate:
            self._call(lambda: json_calls(candidate, self._tools.callable), candidate)
        elif not (self.is_reasoning or self._follows_call):
            self._say(self._space)
        super().end()

    def _hold_space(self, text: str) -> str:
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown

    def _answer(self, text: str) -> None:
        text = self._hold_space(text)
        if text:
            self._has_begun, self._follows_call = True, False
        if not self._tags and (self._has_begun or not self._format.thinking):
            text, self._space = text + self._space, ""
        self._say(text)

    def _judge_candidate(self, text: str) -> None:
        if self._is_call:
            return
        start = "".join(text.split())
        if "```json".startswith(start):
            return
        start = start.removeprefix("```json")
        openings = ['{"type":"function"', *(f'{{"name":"{name}"' for name in self._tools.callable)]
        self._is_call = start.startswith(tuple(openings))
        if not (self._is_call or any(opening.startswith(start) for opening in openings)):
            self._candidate = None
            self._answer(text)

    def _end_call(self, body: list[str], closing: str) -> None:
        assert self._tags is not None
        tools, is_gemma = self._tools.callable, self._format.calls == "gemma"
        written = self._space + self._tags[0] + GEMMA_QUOTE.join(body) + closing
        self._call(lambda: [gemma_call(body, tools) if is_gemma else qwen_call(body[0], tools)], written)
        self._body, self._space, self._follows_call = None, "", True


class HarmonyParser(Parser):
    """gpt-oss writes a series of messages. The header of each names its channel, and perhaps a tool."""

    def __init__(self, stops: Sequence[str], tools: Toolbox) -> None:
        super().__init__(stops, tools)
        self._header: str | None = ""
        self._recipient = self._arguments = ""
        self._written: set[bool] = set()  # Whether there was reasoning (True), and an answer (False).
        self._gap = ""

    def text(self, text: str) -> None:
        if self._header is not None:
            self._header += text
        elif self._recipient:
            self._arguments += text
        elif text:
            self._written.add(self.is_reasoning)
            text, self._gap = self._gap + text, ""
            if self.is_reasoning:
                self.reasoning += text
            else:
                self._say(text)

    def marker(self, marker: str) -> bool:
        if self._header is None and marker in (START, CHANNEL, END):
            self._end_message()
        if self._header is None:
            return False
        if marker != MESSAGE:
            self._header += f" {marker} "
            return True
        recipient = re.search(r"\bto=(\S+)", self._header)
        self._recipient = recipient[1] if recipient else ""
        self.is_reasoning = not recipient and "analysis" in self._header.partition(CHANNEL)[2]
        self._header, self._gap = None, "\n" if self.is_reasoning in self._written else ""
        return True

    def end(self) -> None:
        if self._header is None:
            self._end_message()
        elif "<|" not in self._header and not self._header.startswith(" to="):
            self._say(self._header)
        super().end()

    def _end_message(self) -> None:
        if self._recipient:
            self._call(lambda: [harmony_call(self._recipient, self._arguments, self._tools.callable)], self._arguments)
        self._header, self._recipient, self._arguments, self.is_reasoning = "", "", "", False
