"""Tiny random models with a byte vocabulary, whose markers and templates follow those of each family."""

import json
import shutil

import everkernel as ek
from everkernel.text import Engine, Tokenizer
from random_llama import save_random_llama
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, pre_tokenizers

VOCABULARY = 300
MERGES = [('"', ":"), ("Ġ", '"'), ("{", '"'), ("Ċ", "Ċ"), ('"', "}"), ("e", "r")]

QWEN = """
{%- if tools %}<|im_start|>system {{ tools | tojson }} in <tool_call></tool_call><|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant{{ topic }}
{% if enable_thinking is true %}{{ '<think>\\n' }}
{%- elif enable_thinking is false %}{{ '<think></think>\\n\\n' }}{% endif %}
"""
LLAMA = """
{%- if tools %}<|start_header_id|>system<|end_header_id|>{{ tools | tojson }}<|eot_id|>{% endif %}
{%- for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>
{%- if 'tool_calls' not in m %}{{ m.content }}
{%- elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}
{%- else %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|eot_id|>
{%- endfor %}<|start_header_id|>assistant<|end_header_id|>
"""
GEMMA = """
{%- for tool in tools or [] %}<|tool>{{ tool.function.name }}:<|"|>{{ tool.function.description }}<|"|><tool|>
{%- endfor %}
{%- for m in messages %}<|turn>{{ m.role }} {{ m.content }}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{
{%- for key, value in call.function.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>
{%- endfor %}<turn|>{% endfor %}<|turn>model
"""
HARMONY = """
{%- for tool in tools or [] %}<|start|>developer<|message|>{{ tool.function.description + tool.function.name }}<|end|>
{%- endfor %}
{%- for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}<|start|>assistant<|channel|>commentary<|message|>{{ m.tool_calls[0].function | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant
"""
# It knows no tools, and is as strict about roles as that of Gemma 3.
PLAIN = """
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{{- '<start_of_turn>' + m.role + ' ' + m.content }}<end_of_turn>{% endfor %}<start_of_turn>model
"""
# The template, the special tokens of which the first ends an answer, and the other added tokens.
FAMILIES = {
    "qwen": (
        QWEN,
        "<|im_end|> <|im_start|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    ),
    "llama": (LLAMA, "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>", ""),
    "gemma": (GEMMA, '<turn|> <|turn> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>', ""),
    "harmony": (HARMONY, "<|return|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>", ""),
    "plain": (PLAIN, "<end_of_turn> <start_of_turn>", ""),
}

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 6},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"name": "now"}]


def save_weights(folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    ids = {"bos_token_id": None, "eos_token_id": None}
    return save_random_llama(folder, vocab_size=VOCABULARY, max_position_embeddings=4096, **shape, **ids)


def save_tokenizer(folder, family, template=None):
    own_template, special, added = FAMILIES[family]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = RawTokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special.split())
    tokenizer.add_tokens(added.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": (template or own_template).strip(), "eos_token": special.split()[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Engines:
    """Gives an Engine for each family, all on one model."""

    def __init__(self, tmp_path_factory):
        self._new_folder = lambda: tmp_path_factory.mktemp("chat")
        self._weights = save_weights(self._new_folder())
        self._model = ek.Model.load(ek.Runtime(device="cpu", sms=1), self._weights)
        self._shared, self._all = {}, []

    def folder(self, family, template=None):
        return save_tokenizer(shutil.copytree(self._weights, self._new_folder(), dirs_exist_ok=True), family, template)

    def new(self, family="qwen", template=None, **options):
        self._all.append(Engine(ek.Decoder(self._model, **options), Tokenizer(self.folder(family, template))))
        return self._all[-1]

    def __getitem__(self, family):
        if family not in self._shared:
            self._shared[family] = self.new(family)
        return self._shared[family]

    def close(self):
        for engine in self._all:
            engine.close()


def ids_of(engine, *parts):
    """In a string, spellings are markers. In a list they are spelled out, letter by letter."""
    encode = engine.tokenizer.encode_raw
    return [token for part in parts for text in (part if isinstance(part, list) else [part]) for token in encode(text)]
