"""Conversation: a chat on one sequence, which keeps what its turns have in common. See docs/text.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from everkernel._request import Request, RequestOptions
from everkernel.text._errors import InvalidRequest
from everkernel.text._messages import read_messages
from everkernel.text._options import Message, Options, given_options, whole_number
from everkernel.text._plan import Plan
from everkernel.text._prompt import ChatPrompt
from everkernel.text._stream import Stream

if TYPE_CHECKING:
    from everkernel.text._engine import Engine


def _without_oldest(messages: list[Message], share: float) -> list[Message] | None:
    """Drops whole turns until about `share` of the text is left. None if there is only one."""
    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if len(turns) < 2:
        return None
    sizes = [len(message["content"]) + len(str(message.get("tool_calls", ""))) + 1 for message in messages]
    excess, kept = sum(sizes) * (1 - share) - sum(sizes[turns[0] : turns[1]]), 1
    # The latest answer, to which a user most often refers, goes only if nothing else is left.
    while excess > 0 and len(turns) - kept > 2:
        excess -= sum(sizes[turns[kept] : turns[kept + 1]])
        kept += 1
    return messages[: turns[0]] + messages[turns[kept] :]


@dataclass
class _Turn:
    plan: Plan
    prompt: ChatPrompt
    messages: list[Message]  # Up to its answer.
    kept: int  # So many of its first tokens are known to be those of the turn before.
    dropped: int


class Conversation:
    """`Engine.conversation` makes one. Call `say` from one thread or task at a time, and `interrupt` from any."""

    def __init__(self, engine: "Engine", opening: Sequence[Message], options: Mapping[str, Any]) -> None:
        self.dropped = 0  # How many messages had to make room.
        self._engine, self._options = engine, given_options(options)
        self._settled: list[Message] = [*read_messages(opening)] if opening else []
        self._latest: tuple[_Turn, Stream] | None = None
        self._heard: int | None = None
        # None while a turn is being prepared, which may fail and leave it half changed.
        self._prompt: ChatPrompt | None = None

    @property
    def messages(self) -> list[Message]:
        """The conversation, with as much of the latest answer as has been read. A turn that failed is no part of it."""
        earlier, answer = self._history()
        return earlier + answer

    def say(self, *messages: str | Message, **options: Unpack[Options]) -> Stream:
        """Ends the answer that still runs, adds the messages, and begins the next. A string is the user's message."""
        return self._start(self._prepare(*self._take(messages, options)))

    async def say_async(self, *messages: str | Message, **options: Unpack[Options]) -> Stream:
        arguments = self._take(messages, options)
        return self._start(await self._engine._in_background(lambda: self._prepare(*arguments)))

    def interrupt(self, heard: int | None = None) -> None:
        """Ends the answer. Of its text, the first `heard` characters stay in the conversation, or all that was read."""
        if (latest := self._latest) is not None:
            self._heard = self._heard if heard is None else whole_number("heard", heard, 0)
            latest[1].cancel()

    def _history(self) -> tuple[list[Message], list[Message]]:
        if self._latest is None or self._latest[1]._error is not None:
            return self._settled, []
        turn, stream = self._latest
        answer = stream.answers[0]
        if self._heard is not None:
            answer = replace(answer, text=answer.text[: self._heard], tool_calls=())
        return turn.messages, [answer.message]

    def _take(
        self, messages: Sequence[str | Message], options: Options
    ) -> tuple[list[Message], list[Message], list[object], dict[str, Any], ChatPrompt | None]:
        given = self._options | given_options(options)
        if given.get("n", 1) != 1 or given.get("score_prompt"):
            name = "score_prompt" if given.get("score_prompt") else "n"
            raise InvalidRequest(f"A conversation cannot take `{name}`. Give its messages to Engine.generate.", name)
        self.interrupt()
        (earlier, answer), prompt, self._prompt = self._history(), self._prompt, None
        said: list[object] = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
        return earlier, answer, said, given, prompt if answer else None

    def _prepare(
        self,
        earlier: list[Message],
        answer: list[Message],
        said: list[object],
        given: dict[str, Any],
        prompt: ChatPrompt | None,
    ) -> _Turn:
        plan = self._engine._plan(given)
        new = [*answer, *read_messages(said)] if said else answer
        messages, variables = earlier + new, given.get("variables", {})
        if prompt is None or (prompt.tools, prompt.variables) != (plan.tools.shown, variables):
            prompt, new = self._engine._chat_prompt(plan, variables, grows=True), messages
        encoded, count = prompt.add(new), len(messages)

        longest = plan.decoder.max_length()
        room = longest - min(plan.settings.max_tokens or longest, longest // 4)
        # What stays must be computed again. If only just enough were dropped, that would happen at every turn.
        while len(encoded.ids) > room and (fewer := _without_oldest(messages, room / 2 / len(encoded.ids))):
            messages, prompt = fewer, self._engine._chat_prompt(plan, variables, grows=True)
            encoded = prompt.add(messages)
        plan.set_prompt(encoded.ids, is_chat=True)
        return _Turn(plan, prompt, messages, encoded.kept, count - len(messages))

    def _start(self, turn: _Turn) -> Stream:
        latest, settled = self._latest, self.messages
        # Should the start fail, the request may be anywhere between two turns. The next then begins a new one.
        self._latest, self._settled, self._heard = None, settled, None

        def begin(options: RequestOptions) -> Request:
            ids = turn.plan.ids
            if latest is None or latest[0].plan.settings.options.get("scope") != options.get("scope"):
                return turn.plan.decoder.generate(ids, **options)
            # A template may rewrite earlier turns, and an answer's text need not encode to the tokens that made it.
            source = latest[1]._first
            held = latest[0].plan.ids[turn.kept :] + [token.id for token in source.tokens]
            pairs = zip(held, ids[turn.kept :], strict=False)
            common = turn.kept + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            source.request.rewind(common)
            source.request.extend(ids[common:], **options)
            return source.request

        stream = self._engine._start(turn.plan, begin)
        self._latest, self._prompt = (turn, stream), turn.prompt
        self.dropped += turn.dropped
        return stream
