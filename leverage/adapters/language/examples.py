"""Question-answer pairs as tokens, and batches of similar length."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from leverage.linalg.arrays import Array

PROMPT = "Question: {question}\nAnswer: "
FIELDS = ("question", "answer")


class Example(NamedTuple):
    """The tokens of a prompt and its answer, which is `tokens[start:]`."""

    tokens: tuple[int, ...]
    start: int


def texts(pairs: Any, name: str = "pairs") -> list[tuple[str, str]]:
    """(question, answer) from tuples, or from mappings or a table with those two names."""
    columns = getattr(pairs, "column_names", getattr(pairs, "columns", None))
    if (columns := pairs if isinstance(pairs, Mapping) else columns) is not None:
        if any(key not in columns or isinstance(pairs[key], str) for key in FIELDS):
            raise TypeError(
                f'{name} needs the columns "question" and "answer", with an entry for each pair.'
            )
        pairs = zip_longest(*(np.asarray(pairs[key], dtype=object) for key in FIELDS))
    out = []
    for i, pair in enumerate(pairs):
        both = tuple(map(pair.get, FIELDS)) if isinstance(pair, Mapping) else pair
        paired = isinstance(both, tuple | list | np.ndarray) and len(both) == 2
        if not (paired and all(isinstance(text, str) for text in both)):
            raise TypeError(
                f"{name}[{i}] is {pair!r:.80}. Give two strings, (question, answer), or a mapping "
                'with the keys "question" and "answer".'
            )
        if not str(both[1]).strip():
            raise ValueError(f"{name}[{i}] has an empty answer, so it has no loss. Leave it out.")
        out.append((str(both[0]), str(both[1])))
    if not out:
        raise ValueError(f"{name} is empty. Give at least one (question, answer).")
    return out


def encode(
    tokenizer: Any, pairs: Any, prompt: str, limit: float, name: str = "pairs"
) -> list[Example]:
    """Tokenise prompt and answer apart, so that no token straddles the two."""
    head = prompt.rstrip(" ")
    space = prompt[len(head) :]  # most vocabularies keep a space with the word that follows it
    begin, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    opening = [begin] if begin is not None and tokenizer.encode("a")[:1] == [begin] else []

    def specials(text: str) -> list[str]:
        return [token for token in tokenizer.all_special_tokens if token in text]

    def ids(text: str, literal: bool = True) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal))

    # A pair's text stays text even if it spells a special token. Only the prompt's are special.
    literal, out = not specials(prompt), []
    for i, (question, answer) in enumerate(texts(pairs, name)):
        if not literal and (found := specials(question)):
            raise ValueError(
                f"The question of {name}[{i}] spells the special token {found[0]!r}. Remove it, or "
                "use a prompt without special tokens."
            )
        asked = ids(head.replace("{question}", question), literal)
        asked = asked if asked[:1] == opening else opening + asked
        tokens = (*asked, *ids(space + answer), *([] if end is None else [end]))
        if not asked:
            raise ValueError(f"{name}[{i}] has an empty prompt, so nothing predicts its answer.")
        if len(tokens) > limit:
            raise ValueError(
                f"{name}[{i}] has {len(tokens)} tokens, but the model takes {limit}. Shorten it."
            )
        out.append(Example(tokens, len(asked)))
    return out


def answer_lengths(examples: Sequence[Example]) -> Array:
    return np.array([len(tokens) - start for tokens, start in examples])


def batches(examples: Sequence[Example], budget: int) -> Iterator[list[int]]:
    """Positions, grouped by length so that a padded batch holds at most `budget` tokens."""
    batch: list[int] = []
    for i in sorted(range(len(examples)), key=lambda i: len(examples[i].tokens)):
        if batch and (len(batch) + 1) * len(examples[i].tokens) > budget:
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch
