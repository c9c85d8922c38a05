"""A bounded queue between an iterator and its consumer."""

from collections import deque
from collections.abc import Iterable, Iterator


def iterate_with_lookahead[Item](items: Iterable[Item], lookahead_count: int) -> Iterator[Item]:
    """Yields `items` in order, each after `lookahead_count` further items have been drawn.

    If drawing an item starts asynchronous work, such as a future or a JAX computation, then that work overlaps with
    the consumer, and at most `lookahead_count + 1` items are in flight.
    """
    pending: deque[Item] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > lookahead_count:
            yield pending.popleft()
    while pending:
        yield pending.popleft()
