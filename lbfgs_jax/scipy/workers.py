"""SciPy's `workers` option, which evaluates the points of a finite difference in parallel."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from lbfgs_jax.backend import validation

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@contextlib.contextmanager
def open_workers(workers: Any) -> Iterator[MapFunction]:
    """Yield a function like `map` for `workers`.

    Args:
        workers: `None`, a function like `map`, a number of processes, or −1 for one per core.

    Raises:
        ValueError: If `workers` is none of these.
    """
    if callable(workers):
        yield workers
    elif workers is None or workers == 1:
        yield map
    else:
        process_count = (
            None if workers == -1 else validation.validate_integer("workers", workers, 1)
        )
        with ProcessPoolExecutor(process_count) as pool:
            yield pool.map
