"""Lets several threads share the large nests of one block.

The thread that was called leads: it runs the program, and posts a piece of each large nest to the
mailbox of each helper. When it has done its own piece it takes back any that no helper has begun.
So it never waits for a thread that the system is not running, unless that one is inside a piece.
A piece gives the same bits whoever runs it, so helpers may come and go at any time.

The mailboxes lie before the scratch memory, thread 0's last. A helper's has four words: its state,
which is one of those below or else the function that is posted; that function's block and table;
and whether to leave. The leader's counts the work that has been done.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from jaxsgd.engines import hardware

_MAILBOX_BYTES = 128  # Two lines of the cache, since some processors fetch them in pairs.
_IDLE, _BUSY = 0, 1
_LEAVE = 3  # The number of that word.
_SPINS = 256  # After so many turns of a wait, a thread offers its core to others.
_PROBE_SECONDS, _SETTLED_SECONDS = 0.006, 0.15
_WORKING: set["Team"] = set()  # The teams that are in a kernel now. They share the cores.

SOURCE = f"""
declare i32 @sched_yield()

define internal void @wait(i64 %turn) nounwind {{
    %rest = urem i64 %turn, {_SPINS}
    %long = icmp eq i64 %rest, 0
    br i1 %long, label %offer, label %spin
offer:
    call i32 @sched_yield()
    ret void
spin:
    call void @pause_briefly()
    ret void
}}

define internal void @serve(ptr %scratch, i64 %thread) nounwind {{
entry:
    %boxes = getelementptr i8, ptr %scratch, i64 -{_MAILBOX_BYTES}
    %offset = mul i64 %thread, -{_MAILBOX_BYTES}
    %box = getelementptr i8, ptr %boxes, i64 %offset
    %where = getelementptr i8, ptr %box, i64 8
    %which = getelementptr i8, ptr %box, i64 16
    %whether = getelementptr i8, ptr %box, i64 {8 * _LEAVE}
    br label %look
look:
    %turn = phi i64 [1, %entry], [%next, %idle], [1, %claim], [1, %work]
    %leave = load atomic i64, ptr %whether monotonic, align 8
    switch i64 %leave, label %done [i64 0, label %stay]
stay:
    %state = load atomic i64, ptr %box monotonic, align 8
    switch i64 %state, label %claim [i64 {_IDLE}, label %idle]
idle:
    call void @wait(i64 %turn)
    %next = add i64 %turn, 1
    br label %look
claim:
    %outcome = cmpxchg ptr %box, i64 %state, i64 {_BUSY} acquire monotonic
    %won = extractvalue {{i64, i1}} %outcome, 1
    br i1 %won, label %work, label %look
work:
    %block = load i64, ptr %where
    %table = load ptr, ptr %which
    %job = inttoptr i64 %state to ptr
    call void %job(ptr %scratch, ptr %table, i64 %block, i64 %thread)
    store atomic i64 {_IDLE}, ptr %box release, align 8
    br label %look
done:
    ret void
}}

define internal void @share(
    ptr %job, ptr %scratch, ptr %table, i64 %block, i64 %last, i64 %cycles
) nounwind {{
entry:
    %boxes = getelementptr i8, ptr %scratch, i64 -{_MAILBOX_BYTES}
    %posted = ptrtoint ptr %job to i64
    br label %post
post:
    %i = phi i64 [%last, %entry], [%i.next, %post]
    %i.offset = mul i64 %i, -{_MAILBOX_BYTES}
    %i.box = getelementptr i8, ptr %boxes, i64 %i.offset
    %where = getelementptr i8, ptr %i.box, i64 8
    store i64 %block, ptr %where
    %which = getelementptr i8, ptr %i.box, i64 16
    store ptr %table, ptr %which
    store atomic i64 %posted, ptr %i.box release, align 8
    %i.next = sub i64 %i, 1
    %i.more = icmp ugt i64 %i, 1
    br i1 %i.more, label %post, label %own
own:
    call void %job(ptr %scratch, ptr %table, i64 %block, i64 0)
    br label %collect
collect:
    %k = phi i64 [%last, %own], [%k.next, %collected]
    %offset = mul i64 %k, -{_MAILBOX_BYTES}
    %box = getelementptr i8, ptr %boxes, i64 %offset
    br label %look
look:
    %turn = phi i64 [1, %collect], [%next, %busy], [1, %claim]
    %state = load atomic i64, ptr %box acquire, align 8
    switch i64 %state, label %claim [i64 {_IDLE}, label %collected i64 {_BUSY}, label %busy]
busy:
    call void @wait(i64 %turn)
    %next = add i64 %turn, 1
    br label %look
claim:
    %outcome = cmpxchg ptr %box, i64 %posted, i64 {_IDLE} monotonic monotonic
    %won = extractvalue {{i64, i1}} %outcome, 1
    br i1 %won, label %work, label %look
work:
    call void %job(ptr %scratch, ptr %table, i64 %block, i64 %k)
    br label %collected
collected:
    %k.next = sub i64 %k, 1
    %k.more = icmp ugt i64 %k, 1
    br i1 %k.more, label %collect, label %done
done:
    %before = load i64, ptr %boxes
    %after = add i64 %before, %cycles
    store atomic i64 %after, ptr %boxes monotonic, align 8
    ret void
}}
"""


class Team:
    """The working memory of one leading thread, and the threads that help it.

    Helpers slow a block down if their cores are busy with other work, or far from the leader's
    cache. So the team keeps trying with and without them, and works in whichever way is faster.

    Attributes:
        scratch: The address of the memory. It is kept between calls, so its pages stay mapped.
    """

    def __init__(self, threads: int, scratch_bytes: int) -> None:
        room = threads * _MAILBOX_BYTES
        memory = np.empty(_MAILBOX_BYTES + room + scratch_bytes, np.uint8)
        start = -memory.ctypes.data % _MAILBOX_BYTES
        self._mailboxes = memory[start : start + room].view(np.int64).reshape(threads, -1)[::-1]
        self._mailboxes[...] = 0
        self.scratch: int = memory.ctypes.data + start + room
        self._is_helped, self._settled_until = True, 0.0

    def run(self, enter: Callable[[int], None]) -> None:
        """Calls `enter(0)` on this thread, and `enter(k)` on helper `k` whenever it is to serve."""
        # A bare lock says when the leader is done, since Ctrl-C could leave an `Event` half set.
        supervisor = None
        with (working := threading.Lock()):
            try:
                _WORKING.add(self)
                if len(self._mailboxes) > 1:
                    supervisor = threading.Thread(
                        target=self._supervise, args=(enter, working), daemon=True
                    )
                    supervisor.start()
                enter(0)
            finally:
                _WORKING.discard(self)
        if supervisor:
            supervisor.join()

    def _supervise(self, enter: Callable[[int], None], working: threading.Lock) -> None:
        def speed(is_helped: bool, seconds: float) -> float:
            threads = min(len(self._mailboxes), hardware.cores() // max(len(_WORKING), 1))
            self._mailboxes[1:, _LEAVE] = False
            try:
                serving = [pool.submit(enter, k) for k in range(1, threads if is_helped else 1)]
                began, work = time.perf_counter(), self._mailboxes[0, 0]
                if working.acquire(timeout=seconds):
                    working.release()
                result = (self._mailboxes[0, 0] - work) / (time.perf_counter() - began)
            finally:
                self._mailboxes[1:, _LEAVE] = True
            wait(serving)
            return result

        with ThreadPoolExecutor(len(self._mailboxes) - 1, "jaxsgd") as pool:
            while working.locked():
                if (left := self._settled_until - time.perf_counter()) > 0:
                    speed(self._is_helped, left)
                    continue
                helped, alone = speed(True, _PROBE_SECONDS), speed(False, _PROBE_SECONDS)
                if working.locked():
                    # If no nest was finished with help, they are so large that it must pay.
                    self._is_helped = helped >= alone or not helped
                    self._settled_until = time.perf_counter() + _SETTLED_SECONDS
