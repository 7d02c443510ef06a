"""Engine: text in, text out, for many callers at once. See docs/text.md."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar

from typing_extensions import Unpack

from everkernel._checkpoint import Checkpoint
from everkernel._decoder import Decoder, DecoderOptions
from everkernel._draft_source import DraftSource
from everkernel._errors import Error, InvalidArgument
from everkernel._gemm import Compression, Quantization
from everkernel._model import Model
from everkernel._request import Request, RequestOptions
from everkernel._runtime import Runtime
from everkernel._tasks import PathLike, require_type
from everkernel.text._conversation import Conversation
from everkernel.text._errors import InvalidRequest
from everkernel.text._options import Message, Options, Prompt, Raw, given_options
from everkernel.text._plan import Plan
from everkernel.text._prompt import ChatPrompt
from everkernel.text._settings import GenerationConfig
from everkernel.text._stream import Stream
from everkernel.text._tokenizer import Tokenizer

# So many requests of event loops are prepared at once, each with a sandbox's process if it needs one.
_PREPARING = 16

_Result = TypeVar("_Result")


class Engine:
    """Any thread and any event loop may use it."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        *,
        settings: PathLike | None = None,
        thread: bool = True,
        warm_up: bool = True,
    ) -> None:
        """`settings` is the folder with generation_config.json, if that is not the tokenizer's."""
        require_type("decoder", decoder, Decoder)
        require_type("tokenizer", tokenizer, Tokenizer)
        self.decoder, self.tokenizer = decoder, tokenizer
        self._config = GenerationConfig(tokenizer.folder if settings is None else Path(settings))
        self.defaults = self._config.sampling({})
        self.notes = tokenizer.notes + self._config.notes({})
        self._workers = ThreadPoolExecutor(_PREPARING, "everkernel prompts")
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_closed, self._owns_thread = False, thread and not decoder.has_thread()
        if warm_up:
            tokenizer._warm_up()
        if thread:
            decoder.start_thread()

    @staticmethod
    def load(
        model: PathLike,
        *,
        runtime: Runtime | None = None,
        dtype: Literal["bf16", "fp16"] | None = None,
        quantize: Quantization | None = None,
        compress: Compression | None = None,
        draft: PathLike | None = None,
        draft_quantize: Quantization | None = None,
        **options: Unpack[DecoderOptions],
    ) -> "Engine":
        """`model` and `draft` are folders or Hugging Face ids. An unsupported model is refused before its download."""
        runtime = Runtime() if runtime is None else runtime
        checkpoint = Checkpoint(os.fsdecode(model))
        tokenizer = Tokenizer(checkpoint.tokenizer_folder)
        drafter = DraftSource(draft, options.get("draft_tokens"))
        checkpoint.fetch_weights()
        folder, adapter = checkpoint.model_folder, checkpoint.folder if checkpoint.base else None
        weights = Model.load(
            runtime,
            folder,
            adapter=adapter,
            dtype=dtype,
            quantize=quantize,
            compress=compress,
            draft=drafter.fetch(),
            draft_quantize=draft_quantize,
        )
        return Engine(Decoder(weights, **options), tokenizer, settings=folder)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Puts a request in line. Bad input raises InvalidRequest, and nothing runs."""
        return self._start(self._prepare(prompt, given_options(options)))

    async def generate_async(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, but the template, the tokenizer and the grammar run on another thread."""
        given = given_options(options)
        return self._start(await self._in_background(lambda: self._prepare(prompt, given)))

    def conversation(self, opening: str | Sequence[Message] = (), **options: Unpack[Options]) -> Conversation:
        """`opening` is a system message, or the messages so far. `options` are the defaults of every turn."""
        messages = [{"role": "system", "content": opening}] if isinstance(opening, str) else opening
        return Conversation(self, messages, options)

    def close(self) -> None:
        """Cancels all streams, and ends the threads and processes that it started."""
        with self._lock:
            self._is_closed = True
            streams = list(self._streams)
        for stream in streams:
            stream._close()
        self._workers.shutdown()
        self.tokenizer._sandbox.close()
        if self._owns_thread:
            self.decoder.stop_thread()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise Error("The Engine is closed.")

    async def _in_background(self, work: Callable[[], _Result]) -> _Result:
        self._require_open()
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    def _plan(self, given: Mapping[str, Any]) -> Plan:
        self._require_open()
        return Plan(self.decoder, self.tokenizer, self._config, given)

    def _chat_prompt(self, plan: Plan, variables: Mapping[str, Any] | None, *, grows: bool = False) -> ChatPrompt:
        own = self.tokenizer
        return ChatPrompt(own._encoder, own._template, own._format, plan.tools.shown, variables, grows=grows)

    def _prepare(self, prompt: Any, given: Mapping[str, Any]) -> Plan:
        plan = self._plan(given)
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) and (self.tokenizer.has_template or plan.tools.shown):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            plan.set_prompt(self.tokenizer.encode_text(prompt), is_chat=False)
        elif isinstance(prompt, Raw):
            plan.set_prompt(self.tokenizer.encode_raw(prompt.text), is_chat=False)
        elif not isinstance(prompt, list | tuple):
            cause = f"A prompt is a string, Raw, or a list of messages or of ids, not {type(prompt).__name__}."
            raise InvalidRequest(cause, "prompt")
        elif prompt and isinstance(prompt[0], Mapping):
            plan.set_prompt(self._chat_prompt(plan, given.get("variables")).add(prompt).ids, is_chat=True)
        else:
            plan.set_prompt(self._checked_ids(prompt), is_chat=False)
        return plan

    def _checked_ids(self, ids: Sequence[Any]) -> list[int]:
        vocabulary = self.decoder.model.info.vocabulary
        for token in ids:
            if not (type(token) is int and 0 <= token < vocabulary):
                raise InvalidRequest(f"The prompt has {token!r:.40}, but ids are from 0 to {vocabulary - 1}.", "prompt")
        return list(ids)

    def _start(self, plan: Plan, begin: Callable[[RequestOptions], Request] | None = None) -> Stream:
        try:
            stream = Stream(plan, begin)
        except InvalidArgument as error:
            field = next((name for name in plan.settings.options if name in str(error)), None)
            raise InvalidRequest(str(error), field) from error
        with self._lock:
            self._streams.add(stream)
        if self._is_closed:
            stream._close()
        return stream
