"""The agreement on an update, on real threads with a barrier as their all-reduce."""

import queue
import random
import threading
import time

import pytest

from nbaccel._job.group import RankGroup
from nbaccel._job.pause import Pause
from nbaccel._protocol.messages import Hold, PauseAt, Resume
from nbaccel._worker.pauses import Pauses

RANKS = 3


class ThreadHost:
    """Delays each rank's messages by a random number of looks."""

    def __init__(self, dice):
        self.ranks, self.dice = range(RANKS), dice
        self.inboxes, self.news = [[] for _ in self.ranks], queue.SimpleQueue()
        self.resumes = [queue.SimpleQueue() for _ in self.ranks]
        self.pauses, self.updates = {}, [0] * RANKS
        self.all_reduce = threading.Barrier(RANKS)
        self.threads = [
            threading.Thread(target=self.train, args=[r], daemon=True) for r in self.ranks
        ]

    def train(self, rank):
        dice = random.Random(rank)
        pauses = Pauses(lambda message: self.news.put((rank, message)), self.resumes[rank].get)
        self.pauses[rank] = pauses
        while True:
            try:
                self.all_reduce.wait()
            except threading.BrokenBarrierError:
                return
            time.sleep(dice.random() / 2000)
            self.updates[rank] += 1
            pauses._after_step()

    def send(self, rank, message):
        self.inboxes[rank].append(message)

    def receive(self, seconds):
        time.sleep(seconds)
        for rank, pauses in list(self.pauses.items()):
            if self.inboxes[rank] and self.dice.random() < 0.4:
                match self.inboxes[rank].pop(0):
                    case Hold(number):
                        pauses.hold(number)
                    case PauseAt(update):
                        pauses.agree(update)
                    case Resume() if pauses.end():
                        self.resumes[rank].put(None)
        return [self.news.get() for _ in range(self.news.qsize())]


@pytest.mark.timeout(120)
def test_all_ranks_pause_at_one_update_whatever_was_called_off_before():
    dice = random.Random(0)
    group = RankGroup([host := ThreadHost(dice)])
    for thread in host.threads:
        thread.start()
    reached = []
    while len(reached) < 60:
        pause, patience = Pause(group), dice.choice([1, 3, 8, 10**9])
        while not pause.is_reached and (patience := patience - 1):
            group.receive(0.0002)
            pause.advance()
        if pause.is_reached:
            assert host.updates == [pause.update] * RANKS
            reached.append(pause.update)
        pause.end()
    host.all_reduce.abort()
    assert reached == sorted(set(reached))
