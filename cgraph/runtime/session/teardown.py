"""The steps that take an attachment from its stop to its end."""

from collections.abc import Callable, Iterator

from cgraph.process.deadline import Deadline
from cgraph.runtime import borrowing, protocol
from cgraph.runtime.session.attachment import REPLY_SECONDS, Attachment, State
from cgraph.runtime.session.session import Session


def _until(condition: Callable[[], bool], timeout: float | None) -> Iterator[None]:
    deadline = Deadline(timeout)
    while not condition() and not deadline.passed():
        yield


def _drain(attachment: Attachment) -> Iterator[None]:
    """Gives submitted work its grace, unless something has failed."""

    def is_drained() -> bool:
        attachment.act_on_suspicion()
        with attachment.containing_errors():
            if attachment.user and not attachment.cause:
                return not attachment.user.poll()
        return True

    yield from _until(lambda: attachment.state is State.DRAINING, None)
    yield from _until(is_drained, attachment.grace)


def _unload(attachment: Attachment, stuck_after: float) -> Iterator[None]:
    connected = [session for session in attachment.sessions if session.connection]
    replies = {session: session.unload(attachment.tag, stuck_after) for session in connected}

    def have_all_replied() -> bool:
        return all(session.closed or reply.done() for session, reply in replies.items())

    yield from _until(have_all_replied, REPLY_SECONDS)
    for session, reply in replies.items():
        may_have_handles = not reply.done() or reply.result()
        if may_have_handles and not session.closed:
            borrowing.claim(session.actor, attachment.key, None)


def tear_down(attachment: Attachment, release: Callable[[Session, int], bool]) -> Iterator[None]:
    """Yields whenever it has to wait, so that one thread can tear down many attachments.

    `release` gives up a tag's share in a session, and says whether that was the last.
    """
    yield from _drain(attachment)
    user, had_grace = attachment.user, not attachment.cause
    if user:
        with attachment.containing_errors():
            user.fail_unfinished()
    attachment.begin_unloading()
    yield from _unload(attachment, stuck_after=0 if had_grace else protocol.GRACE_SECONDS)
    if user:
        with attachment.containing_errors():
            user.finish()
    leaving = [session for session in attachment.sessions if release(session, attachment.tag)]
    yield from _until(lambda: all(session.closed for session in leaving), REPLY_SECONDS)
    for session in leaving:
        session.close()
