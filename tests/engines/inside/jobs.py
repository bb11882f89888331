"""The other end of a `Session`."""

import contextlib
import sys
import traceback
from multiprocessing.connection import Connection


def answer_jobs(serve, clean_up=lambda: None):
    pipe = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        while job := pipe.recv():
            try:
                pipe.send(serve(**job))
            except Exception:
                pipe.send(traceback.format_exc())
            clean_up()
