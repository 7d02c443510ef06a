"""Puts a tokenizer together from a checkpoint's files, with the precedence that transformers gives them."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from everkernel._errors import UserError
from everkernel._files import read_json

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The tokens that a class of transformers has unless the files say otherwise.
_TOKENS_OF_CLASS = {
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# For these types of model, transformers passes over a `tokenizer_class` of LlamaTokenizer.
_NEVER_LLAMAS_CLASS = {"granite", "ministral", "ministral3", "mistral", "mistral3", "olmo2", "olmo3", "phi3", "qwen2"}


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    config: dict[str, Any]
    named_tokens: dict[str, str]  # Such as "eos_token".
    notes: list[str]


def load_tokenizer(folder: Path) -> TokenizerFiles:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    config = read_json(folder / "tokenizer_config.json")
    model = read_json(folder / "config.json")
    class_name = str(config.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    if class_name == "LlamaTokenizer" and str(model.get("model_type")) not in _NEVER_LLAMAS_CLASS:
        tokenizer = _with_llamas_spaces(tokenizer, config)
    # A token that is null stays so: Qwen has no first token, though its config.json has an id for one.
    settings = _default_tokens(class_name, model, tokenizer) | config
    # Only in checkpoints from before `added_tokens_decoder` do the two separate files count.
    token_map = {} if "added_tokens_decoder" in config else read_json(folder / "special_tokens_map.json")
    try:
        named, unnamed = _special_tokens(settings, token_map)
        special = [*named.values(), *unnamed]
        _add_tokens(tokenizer, _listed_tokens(folder, config, tokenizer, special), special)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The added or special tokens in {folder} are damaged ({error!r}). Download its tokenizer's files again."
        ) from error
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    unused = _not_applied(config, tokenizer)
    notes = [f"{folder / 'tokenizer_config.json'} sets {', '.join(unused)}, which everkernel does not apply."]
    named_tokens = {name: token.content for name, token in named.items()}
    return TokenizerFiles(tokenizer, config, named_tokens, notes if unused else [])


def _read_tokenizer(file: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_buffer(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    except FileNotFoundError as error:
        raise UserError(
            f"{file.parent} has no tokenizer.json. Choose a checkpoint that has one. If this one has a tokenizer "
            "in an older form, load that with transformers' AutoTokenizer and call save_pretrained."
        ) from error
    except ValueError as error:
        raise UserError(f"{file} is damaged ({error}). Download it again.") from error
    # Settings left over from training would silently cut or pad the prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _with_llamas_spaces(tokenizer: Tokenizer, config: dict[str, Any]) -> Tokenizer:
    """`add_prefix_space` puts a space before a text, and `legacy` after each added token too."""
    # Some byte-level tokenizers name this class by mistake, and would lose all their spaces.
    if tokenizer.token_to_id("▁") is None:
        return tokenizer
    has_prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    # Added tokens are searched for as the old normaliser spelled them, until they are loaded again.
    rebuilt: Tokenizer = Tokenizer.from_str(tokenizer.to_str())
    return rebuilt


def _default_tokens(class_name: str, model: dict[str, Any], tokenizer: Tokenizer) -> dict[str, str]:
    if class_name:
        tokens = _TOKENS_OF_CLASS.get(class_name, {})
        return {name: text for name, text in tokens.items() if tokenizer.token_to_id(text) is not None}
    # GPT-2's tokenizer leaves its class, and so its first and last token, to the model.
    ids = {name: model.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    added = tokenizer.get_added_tokens_decoder()
    return {name: added[at].content for name, at in ids.items() if isinstance(at, int) and at in added}


def _token(entry: str | dict[str, Any], **overrides: bool) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in _FLAGS if flag in fields} | overrides)


def _special_tokens(
    config: dict[str, Any], token_map: dict[str, Any]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name, and those without."""
    entries = config | token_map
    unnamed = []
    for source in config, token_map:
        extra = source.get("extra_special_tokens") or source.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            entries |= extra
            extra = source.get("additional_special_tokens") or []
        unnamed += [_token(entry, special=True) for entry in extra]
    named = {
        name: _token(entry, special=True)
        for name, entry in entries.items()
        if name.endswith("_token") and isinstance(entry, str | dict)
    }
    return named, unnamed


def _listed_tokens(
    folder: Path, config: dict[str, Any], tokenizer: Tokenizer, special: list[AddedToken]
) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in config:
        return {int(at): _token(entry) for at, entry in (config["added_tokens_decoder"] or {}).items()}
    known, texts = tokenizer.get_added_tokens_decoder(), {token.content for token in special}
    listed = read_json(folder / "added_tokens.json").items()
    return {int(at): _token(text, special=text in texts) for text, at in listed if at not in known}


def _add_tokens(tokenizer: Tokenizer, listed: dict[int, AddedToken], special: list[AddedToken]) -> None:
    """New tokens get the next free ids. One that tokenizer.json has already takes the flags that are listed for it."""
    known = tokenizer.get_added_tokens_decoder()
    tokens = [token for at, token in sorted(listed.items()) if repr(token) != repr(known.get(at))]
    texts = {token.content for token in (*known.values(), *tokens)}
    tokenizer.add_tokens(tokens + [token for token in special if token.content not in texts])


def _not_applied(config: dict[str, Any], tokenizer: Tokenizer) -> list[str]:
    """The settings for which transformers would depart from tokenizer.json."""
    names = [name for name in ("fast_tokenizer_files", "fix_mistral_regex", "auto_map") if config.get(name)]
    if config.get("clean_up_tokenization_spaces") and not isinstance(tokenizer.model, models.BPE):
        names.append("clean_up_tokenization_spaces")
    if isinstance(wanted := config.get("add_prefix_space"), bool):
        first = "".join(tokenizer.encode("a", add_special_tokens=False).tokens)
        if wanted != first.startswith(("Ġ", "▁")):
            names.append("add_prefix_space")
    return names
