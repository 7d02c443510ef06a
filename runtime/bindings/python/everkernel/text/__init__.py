"""Text in, text out: chat templates, streaming, tools and constrained answers on top of a Decoder. See docs/text.md."""

from everkernel.text._conversation import Conversation
from everkernel.text._engine import Engine
from everkernel.text._errors import InvalidRequest, PromptTooLong
from everkernel.text._options import Message, Options, Prompt, Raw
from everkernel.text._results import Answer, Delta, Finish, Score, ToolCall, Usage
from everkernel.text._stream import Stream
from everkernel.text._tokenizer import Tokenizer

__all__ = [
    "Answer",
    "Conversation",
    "Delta",
    "Engine",
    "Finish",
    "InvalidRequest",
    "Message",
    "Options",
    "Prompt",
    "PromptTooLong",
    "Raw",
    "Score",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "Usage",
]
