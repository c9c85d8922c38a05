"""Preparation of the next items in a background thread."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shardgraph.graphs.containers.lookahead import iterate_with_lookahead


def prefetch[Key, Item](load_item: Callable[[Key], Item], keys: Iterable[Key], buffer_size: int = 2) -> Iterator[Item]:
    """Yields `load_item(key)` for each key in order, like `map`, while a background thread loads the next items.

    Args:
        load_item: Computes one item. An exception is raised in the consumer when it reaches that item.
        keys: The arguments of `load_item`.
        buffer_size: The number of items to load ahead of the consumer.
    """
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch") as executor:
        futures = (executor.submit(load_item, key) for key in keys)
        for future in iterate_with_lookahead(futures, buffer_size):
            yield future.result()
