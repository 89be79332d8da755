"""SIGINT (Ctrl-C) handling that lets a long solve return its best point."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

# An earlier SIGINT raises as usual, so that Ctrl-C can still end a loop of short solves.
_MIN_ELAPSED_SECONDS = 1.0


@contextlib.contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Make the first SIGINT set an event instead of raising `KeyboardInterrupt`.

    This has no effect outside the main thread, or if the program has its own SIGINT handler.

    Yields:
        The event, which the solve polls.

    Raises:
        KeyboardInterrupt: On a second SIGINT, or on one within `_MIN_ELAPSED_SECONDS` of entry.
    """
    interrupt_event, start_time = threading.Event(), time.monotonic()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupt_event
        return

    def handle_sigint(*_: Any) -> None:
        if interrupt_event.is_set() or time.monotonic() - start_time < _MIN_ELAPSED_SECONDS:
            raise KeyboardInterrupt
        interrupt_event.set()

    signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield interrupt_event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
