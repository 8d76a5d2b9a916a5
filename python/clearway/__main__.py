"""The `clearway` command."""

import os
import signal
import sys

from clearway import _native


def main() -> None:
    # The command runs outside the interpreter, which could not act on Ctrl-C before it has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("CLEARWAY_PYTHON", sys.executable)
    sys.exit(_native.main(["clearway", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
