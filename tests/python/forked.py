"""Runs functions in forked processes, which is far quicker than importing PyTorch in each."""

import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import suppress

SECONDS = 120


def wait_until(find):
    """Gives the first true result."""
    deadline = time.monotonic() + SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def _enter(function, arguments, environment, log):
    os.setsid()
    sys.stdout = sys.stderr = file = log.open("w", buffering=1)
    os.dup2(file.fileno(), 1)
    os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    try:
        # What `import torch` does through the entry point.
        importlib.import_module("_rondo_autoload").register()
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Child:
    def __init__(self, function, arguments, environment, log):
        self.log = log
        self.is_ended = False
        log.touch()
        self.process = multiprocessing.get_context("fork").Process(
            target=_enter, args=(function, arguments, environment, log)
        )
        self.process.start()

    def text(self):
        return self.log.read_text(errors="replace")

    def output(self):
        """Waits for the function, and requires it to succeed."""
        self.process.join(SECONDS)
        assert self.process.exitcode == 0, self.text()
        return self.text()

    def kill(self):
        if self.is_ended:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.is_ended = True
