"""The other end of a `Session`."""

import contextlib
import os
import sys
import traceback
from multiprocessing.connection import Connection
from unittest import mock


def answer_jobs(serve, clean_up=lambda: None):
    pipe = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        while job := pipe.recv():
            try:
                with mock.patch.dict(os.environ, job.pop("variables", {})):
                    pipe.send(serve(**job))
            except Exception:
                pipe.send(traceback.format_exc())
            clean_up()
