"""An ordered, multithreaded `map` with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()


def map_with_prefetch(function: Callable[[Item], Result], items: Iterable[Item], num_workers: int) -> Generator[Result]:
    """Yield `map(function, items)`, with one thread that reads `items` and `num_workers` threads that call `function`.

    At most `2 * num_workers + 1` items are pending. Close the generator before the resource that `items` reads from.
    """
    iterator, pending = iter(items), deque[Future[Result]]()
    reader, pool = ThreadPoolExecutor(1), ThreadPoolExecutor(num_workers)

    def process_item(future: Future[Item]) -> Result:
        item = future.result()
        return item if item is _END else function(item)

    try:
        while True:
            while len(pending) < 2 * num_workers + 1:
                pending.append(pool.submit(process_item, reader.submit(next, iterator, _END)))
            if (result := pending.popleft().result()) is _END:
                return
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
        reader.shutdown(cancel_futures=True)
