"""Which of Dynamo's parsers read a model's tool calls and its reasoning.

Those for gpt-oss are never chosen, since they need a vocabulary that is no part of a checkpoint.
"""

from everkernel.text import Tokenizer


def tool_call_parser(tokenizer: Tokenizer) -> str | None:
    form = tokenizer._format
    if form.calls == "qwen":
        return "qwen3_coder" if tokenizer._template and "<function=" in tokenizer._template.source else "hermes"
    if form.calls == "json":
        return "llama3_json" if form.template_has_tools else None
    return "gemma4" if form.calls == "gemma" else None


def reasoning_parser(tokenizer: Tokenizer) -> str | None:
    form = tokenizer._format
    if form.thinking is None:
        return None
    return "qwen3" if form.thinking.open == "<think>" else "gemma4"
