"""The `rondo` command of a wheel, which keeps the program beside the libraries that it needs."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and the command and the ranks that it starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "rondo", ["rondo", *sys.argv[1:]])


if __name__ == "__main__":
    main()
