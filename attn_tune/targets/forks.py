"""Work that a fork must not interrupt: the child would wait for ever for locks that another thread held."""

import os
import threading


def lock_that_forks_await() -> threading.Lock:
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
