"""The retry loop. A generator with no I/O yields a request's steps, and a sync or async driver runs them."""

import logging
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from httpx import Request, Response

from gateway_client._fork import block_forks
from gateway_client.retry.estimator import Attempt
from gateway_client.retry.headers import parse_rate_limit_windows, parse_retry_after
from gateway_client.retry.policy import Backoff, is_retryable
from gateway_client.retry.queue import QueueEntry, QueueRegistry, RetryQueue

if TYPE_CHECKING:
    import anyio

logger = logging.getLogger("gateway_client")

# A denied request keeps its queue position, so that small requests cannot starve a large one. It moves to
# the back after this many attempts, so that one which is always denied cannot block the others.
_ATTEMPTS_PER_POSITION = 3

type _Event = threading.Event | anyio.Event


class _Send:
    """The step that sends one attempt. The driver sets its `outcome`."""

    outcome: Response | Exception

    def get_response(self) -> Response:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class _Sleep[EventT: _Event](NamedTuple):
    """The step that sleeps for `seconds`, or until `wakeup` is set."""

    seconds: float
    wakeup: EventT


def _generate_steps[EventT: _Event](
    queues: QueueRegistry, request: Request, create_event: Callable[[], EventT]
) -> Generator[_Send | _Sleep[EventT]]:
    """Yield the steps of `request`. When they end, its result is the outcome of the last attempt."""
    policy = queues.policy
    now = time.monotonic()
    entry = QueueEntry(deadline_start=now)
    queue = queues.find_queue(request, now)
    backoff = Backoff(policy)
    while True:
        attempt = (yield from _wait_in_queue(queue, entry, create_event)) if queue else Attempt(now)
        if attempt is None:
            return
        try:
            yield (step := _Send())
        except GeneratorExit:
            if queue:
                queue.record_outcome(attempt, time.monotonic(), {}, is_served=False)
            raise
        outcome = step.outcome
        entry.attempt_count += 1
        status = None if isinstance(outcome, Exception) else outcome.status_code
        if status and status < 400 and not queue:
            return

        now = time.monotonic()
        headers = {} if isinstance(outcome, Exception) else outcome.headers
        retry_after = parse_retry_after(headers)
        should_retry = is_retryable(request, outcome) and (retry_after or 0) <= policy.deadline
        # A 429 that no request would retry does not pause the queue, so each request gets its own response.
        if status == 429 and should_retry and policy.max_attempts != 1:
            previous_queue, queue = queue, queues.get_or_create_queue(request, now)
            if previous_queue and previous_queue is not queue:
                previous_queue.record_outcome(attempt, now, {}, is_served=False)
            queue.record_denial(attempt, now, retry_after, parse_rate_limit_windows(headers))
        elif queue:
            is_served = status is not None and status != 429 and status < 500
            windows = parse_rate_limit_windows(headers) if is_served else {}
            queue.record_outcome(attempt, now, windows, is_served)
        if not should_retry or entry.attempt_count == policy.max_attempts:
            return

        reason = status or repr(outcome)
        logger.info("%s %s: attempt %d got %s", request.method, request.url.path, entry.attempt_count, reason)
        backoff.record_failure()
        if entry.attempt_count % _ATTEMPTS_PER_POSITION == 0 or retry_after is None:
            entry.move_to_back()
        if status != 429:
            delay = backoff.compute_delay(retry_after)
            if now + delay > entry.deadline_start + policy.deadline:
                return
            yield _Sleep(delay, create_event())
            now = time.monotonic()
            queue = queues.find_queue(request, now)


def _wait_in_queue[EventT: _Event](
    queue: RetryQueue, entry: QueueEntry, create_event: Callable[[], EventT]
) -> Generator[_Sleep[EventT], None, Attempt | None]:
    queue.add_entry(entry)
    try:
        while True:
            # Install the event before polling, so that no wakeup is lost between the two.
            wakeup = create_event()
            entry.wake = wakeup.set
            result = queue.poll_entry(entry, time.monotonic())
            if result is None or isinstance(result, Attempt):
                return result
            yield _Sleep(result, wakeup)
    finally:
        queue.remove_entry(entry)


def send_with_retries(
    queues: QueueRegistry, request: Request, send: Callable[[Request], Response]
) -> Response:
    """Return the last attempt's response, or raise its exception.

    `send` must read the body of an error response, so that a discarded one holds no connection.
    """
    with closing(_generate_steps(queues, request, threading.Event)) as steps:
        for step in steps:
            if isinstance(step, _Sleep):
                step.wakeup.wait(min(step.seconds, threading.TIMEOUT_MAX))
                continue
            last_send = step
            try:
                step.outcome = send(request)
            except Exception as error:
                step.outcome = error
    return last_send.get_response()


async def send_with_retries_async(
    queues: QueueRegistry, request: Request, send: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Run the equivalent of `send_with_retries` on asyncio or trio."""
    with closing(_generate_steps(queues, request, _create_async_event)) as steps:
        for step in steps:
            if isinstance(step, _Sleep):
                await _sleep_async(step)
                continue
            last_send = step
            try:
                step.outcome = await send(request)
            except Exception as error:
                step.outcome = error
    return last_send.get_response()


def _create_async_event() -> anyio.Event:
    # anyio is imported on the first wait, so that sync programs never load it.
    with block_forks():
        import anyio

        return anyio.Event()


async def _sleep_async(step: _Sleep[anyio.Event]) -> None:
    import anyio

    with anyio.move_on_after(step.seconds):
        await step.wakeup.wait()
