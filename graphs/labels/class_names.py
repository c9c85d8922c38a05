"""Which spellings name the same class, and which class of two is the positive one."""

import re
from collections.abc import Callable, Collection

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.categories import make_category_key

_NEGATIVE_POSITIVE_PAIRS = (
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("inactive", "active"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("fail", "pass"),
    ("low", "high"),
    ("off", "on"),
    ("-", "+"),
)
# These order two names, but one of them alone does not imply the other.
_MORE_PAIRS = (("n", "y"), ("f", "t"), ("−", "+"), ("–", "+"), ("absent", "present"))
_NEGATION_PATTERN = r"(non|not|no|in|im|un)[-_ ]?"


def fold_class_name(name: str) -> str:
    """Returns `name` case-folded and without a trailing period."""
    return name.casefold().removesuffix(".") or name


def select_key_function(names: Collection[str], version: int) -> Callable[[str], str]:
    """Returns the function that maps the spellings of a class to one key, given all `names` and `data.version`."""
    if version < 2 or is_negative_positive_pair(set(map(fold_class_name, names))):
        return fold_class_name
    return make_category_key


def is_negative_positive_pair(folded_names: Collection[str]) -> bool:
    """Returns whether `folded_names` are two names that are known to be opposites, such as `bbb-` and `bbb+`."""
    if len(folded_names) != 2:
        return False
    first, second = folded_names
    return _is_opposite(first, second) or _is_opposite(second, first)


def order_binary_classes(keys: list[str], target_name: str, version: int) -> list[str]:
    """Returns the negative and then the positive class of `target_name`, given its sorted class `keys`."""
    folded_names = list(map(fold_class_name, keys))
    for pair in _NEGATIVE_POSITIVE_PAIRS:
        if set(folded_names) <= set(pair) and len(set(folded_names)) == len(keys):
            key_by_folded_name = dict(zip(folded_names, keys, strict=True))
            return [key_by_folded_name.get(name, name) for name in pair]
    if len(keys) != 2:
        raise InputError(
            f"A binary target needs two classes, but {quote_text(target_name)} has {format_names(keys, 6)}."
        )
    is_negative_of = _is_negation if version < 2 else _is_opposite
    return keys[::-1] if is_negative_of(folded_names[1], folded_names[0]) else keys


def _is_negation(negative: str, positive: str) -> bool:
    return bool(re.fullmatch(_NEGATION_PATTERN + re.escape(positive), negative))


def _is_opposite(negative: str, positive: str) -> bool:
    """Returns whether `negative` negates `positive`, or they differ only by a known pair, as `low risk` does."""
    if _is_negation(negative, positive) or (negative, positive) in _NEGATIVE_POSITIVE_PAIRS:
        return True
    negative_tokens, positive_tokens = (re.findall(r"[^\W\d_]+|\d+|\S", name) for name in (negative, positive))
    if len(negative_tokens) != len(positive_tokens):
        return False
    differences = [pair for pair in zip(negative_tokens, positive_tokens, strict=True) if pair[0] != pair[1]]
    return len(differences) == 1 and (
        differences[0] in (*_NEGATIVE_POSITIVE_PAIRS, *_MORE_PAIRS) or _is_negation(*differences[0])
    )
