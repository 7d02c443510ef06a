"""Turns a stream of tokens into a stream of text that never has to be taken back."""

from collections.abc import Callable, Iterable, Iterator, Sequence

# What a tokenizer gives for bytes that are not, or not yet, a character.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def whole_characters(
    tokens: Iterable[int], decode: Callable[[list[int]], str], context: Sequence[int] = ()
) -> Iterator[str]:
    """The text that `tokens` add to `context`, in pieces. A last character that stays incomplete is left out."""
    # A token's text can depend on the one before, so the window begins with the tokens of the last piece.
    window = list(context)
    shown_tokens, shown = len(window), len(decode(window))
    for token in tokens:
        window.append(token)
        text = decode(window)
        if len(text) > shown and not text.endswith(_INCOMPLETE):
            yield text[shown:]
            del window[:shown_tokens]
            shown_tokens, shown = len(window), len(decode(window))
    if rest := decode(window)[shown:].rstrip(_INCOMPLETE):
        yield rest


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string to be completed. What may begin one is held back until that is known."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [(start + len(stop), start) for stop in stops if (start := held.find(stop)) >= 0]:
            held = held[: min(found)[1]]
            break
        safe = next((at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        if safe > 0:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
