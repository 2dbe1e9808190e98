import multiprocessing
import signal
import time

import pytest

from rlplatform.core.stopping import Stop


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_a_request_even_when_delivered_twice(number):
    before, stop = signal.getsignal(number), Stop()
    with stop.listening():
        signal.raise_signal(number)
        signal.raise_signal(number)
    assert (stop.signal, signal.getsignal(number)) == (number, before)


def test_ctrl_c_again_stops_at_once():
    with Stop().listening():
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_closed_terminal_stops_the_run_unless_nohup_said_otherwise(handler):
    before, stop = signal.signal(signal.SIGHUP, handler), Stop()
    with stop.listening():
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert stop.requested == (handler == signal.SIG_DFL)


@pytest.mark.integration
def test_a_forked_child_can_still_be_terminated():
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()
    with Stop().listening():
        child = fork.Process(target=lambda: (ready.set(), time.sleep(30)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM
