"""Training runs on one thread: its matrices are too small to gain from more, and the sums then never vary."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    with ExitStack() as restore:
        if torch := sys.modules.get("torch"):  # not all training loads it
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        restore.enter_context(threadpool_limits(1))
        yield
