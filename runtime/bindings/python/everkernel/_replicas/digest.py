"""How a replica knows that a frontend makes the same token ids of a chat as it would."""

import hashlib

from everkernel.text import Tokenizer


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    template = tokenizer._template
    parts = tokenizer._tokenizer.to_str(), template and (template.source, sorted(template.variables.items()))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
