"""What a rank reads of its own process."""

import gc
import socket
import sys
import threading
import weakref

import pytest
import torch

from nbaccel._worker import threads
from nbaccel._worker.probing import Prober


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_INFO")
def test_network_use_counts_what_both_ends_of_a_connection_carry():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        with sender, server.accept()[0] as receiver:
            before, _ = threads.network_use()
            sender.sendall(bytes(30_000))
            receiver.recv(30_000, socket.MSG_WAITALL)
            receiver.sendall(b".")  # which acknowledges the rest
            sender.recv(1)
            after, is_resending = threads.network_use()
    assert after - before == pytest.approx(60_000, abs=5_000) and not is_resending


def test_looking_at_a_rank_keeps_none_of_its_tensors_alive():
    prober = Prober(threading.current_thread(), threading.get_native_id())
    look = threading.Thread(target=prober.snapshot, args=(torch.device("cpu"), False, False, False))

    def step():
        activations = torch.ones(1)
        look.start()
        look.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
