"""Threads, signals and forks, while a call waits."""

import os
import signal
import threading

import netslice
import pytest

ENDLESS = 'links = ["a -> b"]\nports = { a = "pipe:a", b = "null:" }'


def test_a_waiting_thread_lets_another_send_and_a_pipe_loses_nothing():
    frames = [bytes(12) + number.to_bytes(48, "big") for number in range(50_000)]
    received = []
    with netslice.open("pipe:a") as near, netslice.open("pipe:a") as far:

        def echo():
            for batch in far:
                far.send(batch)
                if batch[-1] == frames[-1]:
                    return

        def collect():
            while len(received) < len(frames):
                received.extend(near.receive())

        assert len(near.receive(timeout=0.01)) == 0
        threads = [threading.Thread(target=work, daemon=True) for work in (echo, collect)]
        for thread in threads:
            thread.start()
        assert near.send(frames, timeout=60) == len(frames)
        for thread in threads:
            thread.join(60)
    assert received == frames


def receive():
    with netslice.open("pipe:a") as port:
        port.receive(60)


def send():
    with netslice.open("pipe:a") as port:
        port.send([bytes(60)] * 100_000, timeout=60)


def wait_for_graph():
    with netslice.run(toml=ENDLESS, duration=60) as graph:
        graph.wait()


def run_test():
    netslice.device_test("pipe:a", "pipe:a", rate="1kpps", duration=60)


@pytest.mark.parametrize("wait", [receive, send, wait_for_graph, run_test])
def test_ctrl_c_ends_a_wait(wait):
    # The timer's thread needs the GIL, so this also shows that the wait has released it.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def test_closing_ends_the_wait_of_another_thread():
    port = netslice.open("pipe:a")
    threading.Timer(0.1, port.close).start()
    with pytest.raises(netslice.Error, match="it is closed"):
        port.receive(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_is_refused_and_leaves_the_port_alone():
    with netslice.open("pipe:a") as near, netslice.open("pipe:a") as far:
        child = os.fork()
        if child == 0:
            refused = 0
            for use in (lambda: near.receive(0), lambda: near.account):
                try:
                    use()
                except netslice.Error:
                    refused += 1
            near.close()
            os._exit(2 - refused)
        assert os.waitpid(child, 0)[1] == 0
        near.send(bytes(60), timeout=60)
        assert list(far.receive(60)) == [bytes(60)]
