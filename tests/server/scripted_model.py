"""A tiny model that says random letters, unless its template has given it a cue. Then it follows a script."""

import itertools
import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 4096
GREETING = "Hello, wörld.\u2028Bye."
THOUGHT = "Let me see."

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{% if 'refuse' in m.content %}{{ raise_exception('Not that.') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant\n"
    "{% set last = messages[-1].content if messages else '' %}"
    "{% if enable_thinking %}<|think|>{% elif 'weather' in last %}<|call|>{% elif 'hello' in last %}<|greet|>"
    "{% elif 'fail' in last %}<|fail|>{% endif %}"
)

_END = "<|im_end|>"
_PARIS, _ROME = (
    f"\n{json.dumps({'name': 'get_weather', 'arguments': {'city': city}})}\n" for city in ("Paris", "Rome")
)
_AGAIN, _POISON = "\n ", " poison"
# The two bytes of the ö are in different tokens.
_GREETING = [b"Hello", b", w\xc3", b"\xb6rld.", "\u2028Bye.".encode()]
_SCRIPTS = [
    ["<|greet|>", *_GREETING, _END],
    ["<|think|>", "<think>", "\nLet me", " see.", "</think>", "\n\n", _GREETING[0]],
    ["<|call|>", "<tool_call>", _PARIS, "</tool_call>", _END],
    ["<|fail|>", "Well", _POISON],
    [_ROME, "</tool_call>"],
    [_AGAIN, "<tool_call>"],
]
# A script's next token has the weight 5. These come only if a bias or a penalty takes it away.
_RUNNERS_UP = [(("<tool_call>", _ROME), 4.875), (("</tool_call>", _AGAIN), 4.875)]

_SPECIAL = ["<|im_start|>", _END, "<|greet|>", "<|think|>", "<|call|>", "<|fail|>"]
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def _as_bytes(token):
    return token if isinstance(token, bytes) else token.encode()


_SCRIPTED = list(dict.fromkeys(map(_as_bytes, itertools.chain(_SPECIAL, *_SCRIPTS))))
_TOKENS = [bytes([byte]) for byte in range(256)] + _SCRIPTED
VOCABULARY = 1024


def token_id(token):
    return _TOKENS.index(_as_bytes(token))


# With these, the runners-up win once, and the model calls for Paris and for Rome.
TWO_CALLS = {"presence_penalty": 2, "logit_bias": {str(token_id(_AGAIN)): 2}}


def _save_tokenizer(folder):
    # ByteLevel keeps the printable bytes, and numbers the others from 256.
    kept = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet() if ord(letter) < 256}
    moved = {byte: 256 + at for at, byte in enumerate(sorted(set(range(256)) - kept))}
    padded = _TOKENS + [b"unused%d" % at for at in range(len(_TOKENS), VOCABULARY)]
    vocabulary = {token.decode("latin-1").translate(moved): at for at, token in enumerate(padded)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": _END}))


def _weights(hidden, letters):
    """Channel 0 marks an ordinary token, and the next ones a scripted token each. The layer writes to none of them."""
    random, reserved = np.random.default_rng(0), 1 + len(_SCRIPTED)

    def matrix(rows, columns):
        return random.normal(0, columns**-0.5, (rows, columns))

    layer = {f"self_attn.{name}_proj": 1.5 * matrix(hidden, hidden) for name in "qkvo"}
    layer |= {
        "mlp.gate_proj": matrix(32, hidden),
        "mlp.up_proj": matrix(32, hidden),
        "mlp.down_proj": matrix(hidden, 32),
    }
    layer["self_attn.o_proj"][:reserved] = layer["mlp.down_proj"][:reserved] = 0
    layer |= {"input_layernorm": np.ones(hidden), "post_attention_layernorm": np.ones(hidden)}

    embedding, head = matrix(VOCABULARY, hidden), np.zeros((VOCABULARY, hidden))
    embedding[:, :reserved], embedding[:, 0], head[:, 0] = 0, 1, -30
    for letter in letters:
        head[token_id(letter)] = np.r_[np.zeros(reserved), 2 * matrix(1, hidden - reserved)[0]]
    for channel, token in enumerate(_SCRIPTED, 1):
        embedding[token_id(token)] = 1000 * np.eye(hidden)[channel]
    pairs = [(pair, 5) for script in _SCRIPTS for pair in itertools.pairwise(script)]
    for (before, after), weight in pairs + _RUNNERS_UP:
        head[token_id(after), 1 + _SCRIPTED.index(_as_bytes(before))] = weight
    embedding[token_id(_POISON)] = np.nan

    named = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    named |= {"model.embed_tokens": embedding, "model.norm": np.ones(hidden), "lm_head": head}
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in named.items()}


def save_scripted_model(folder, letters=string.ascii_lowercase):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "rms_norm_eps": 1e-6}
    config |= {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    config |= {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "eos_token_id": token_id(_END)}
    (folder / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": False}))
    save_file(_weights(config["hidden_size"], letters), folder / "model.safetensors")
    _save_tokenizer(folder)
    return folder
