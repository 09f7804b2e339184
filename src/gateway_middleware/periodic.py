"""Periodic background threads, which need no traffic or lifespan events and restart after a fork."""

import logging
import os
import weakref
from collections.abc import Callable
from threading import Event, Lock, Thread
from types import MethodType

from gateway_middleware.errors import LedgerUnavailableError

logger = logging.getLogger("gateway_middleware")

_JOIN_TIMEOUT_SECONDS = 2

_Method = Callable[[], object]
_WeakMethod = Callable[[], _Method | None]


class PeriodicTask:
    """A thread that calls `method` every `interval` seconds, until its instance is garbage-collected.

    `failure_message` is logged when it starts to raise, and `recovery_message` when it succeeds again.
    """

    def __init__(
        self, name: str, method: _Method, interval: float, *, failure_message: str, recovery_message: str
    ) -> None:
        self._name, self._weak_method, self._interval = name, _make_weak_method(method), interval
        self._failure_message, self._recovery_message = failure_message, recovery_message
        self._lock = Lock()
        self._running: tuple[Thread, Event] | None = None
        self._resumes_after_fork = False
        _tasks.add(self)

    def start(self) -> None:
        """Start the thread, unless it is running."""
        with self._lock:
            if self._running is None:
                stop_event = Event()
                thread = Thread(target=self._run_loop, args=[stop_event], name=self._name, daemon=True)
                thread.start()
                self._running = thread, stop_event

    def stop(self) -> None:
        """Stop the thread. It can be restarted."""
        with self._lock:
            running, self._running = self._running, None
        if running:
            thread, stop_event = running
            stop_event.set()
            thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_loop(self, stop_event: Event) -> None:
        is_failing = False
        while not stop_event.wait(self._interval) and (method := self._weak_method()):
            try:
                method()
            except Exception as error:
                if not is_failing:
                    is_unexpected = not isinstance(error, LedgerUnavailableError)
                    logger.error("%s %s", self._failure_message, error, exc_info=is_unexpected)
                is_failing = True
            else:
                if is_failing:
                    logger.warning(self._recovery_message)
                is_failing = False
            del method

    def _pause_for_fork(self) -> None:
        # A child process inherits held locks, but not the thread that would release them.
        self._resumes_after_fork = self._running is not None
        self.stop()

    def _resume_after_fork(self) -> None:
        if self._resumes_after_fork:
            self.start()

    def _reset_in_child(self) -> None:
        self._lock, self._running = Lock(), None
        self._resume_after_fork()


def register_after_fork(method: Callable[[], None]) -> None:
    """Call `method` in each forked child before periodic tasks resume. Its instance is held weakly."""
    live_callbacks = [callback for callback in _after_fork_callbacks if callback()]
    _after_fork_callbacks[:] = [*live_callbacks, _make_weak_method(method)]


def _make_weak_method(method: _Method) -> _WeakMethod:
    # The standard `WeakMethod` can print a traceback at interpreter shutdown.
    assert isinstance(method, MethodType)
    instance_reference, function = weakref.ref(method.__self__), method.__func__
    return lambda: None if (instance := instance_reference()) is None else MethodType(function, instance)


_tasks: weakref.WeakSet[PeriodicTask] = weakref.WeakSet()
_after_fork_callbacks: list[_WeakMethod] = []


def _apply_to_tasks(action: Callable[[PeriodicTask], None]) -> None:
    for task in list(_tasks):
        action(task)


def _resume_in_child() -> None:
    for reference in list(_after_fork_callbacks):
        if method := reference():
            method()
    _apply_to_tasks(PeriodicTask._reset_in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _apply_to_tasks(PeriodicTask._pause_for_fork),
        after_in_parent=lambda: _apply_to_tasks(PeriodicTask._resume_after_fork),
        after_in_child=_resume_in_child,
    )
