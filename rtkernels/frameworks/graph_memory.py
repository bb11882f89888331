"""Keeps the arrays that ops allocate during a CuPy stream capture for as long as the graph lives.

CuPy's pool knows nothing of graphs: it would hand scratch and dropped results to the next caller
while each replay still writes to them. torch and XLA guard against that themselves.
"""

import ctypes
import threading

from rtkernels.backends.cuda.libraries import checked, driver, is_capturing
from rtkernels.runtime.spec import Array

_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_lock = threading.Lock()
KEPT: dict[int, tuple[ctypes.c_void_p, list[Array]]] = {}  # by the driver's id of the capture


def keep_for_graph(arrays: list[Array], stream: int) -> None:
    """If the stream is capturing, hold on to the arrays until its graph is gone."""
    if not is_capturing(stream):
        return
    _, capture_id, graph, *_ = checked(driver.cuStreamGetCaptureInfo(stream))
    with _lock:
        if int(capture_id) not in KEPT:
            KEPT[int(capture_id)] = _signal_at_end_of(graph), []
        KEPT[int(capture_id)][1].extend(arrays)


def release_finished_graphs() -> None:
    with _lock:
        for capture_id, (semaphore, _) in list(KEPT.items()):
            if _libc.sem_trywait(semaphore) == 0:
                del KEPT[capture_id]
                _libc.free(semaphore)


def _signal_at_end_of(graph: object) -> ctypes.c_void_p:
    """A semaphore that the driver posts once the graph and all its instances are destroyed.

    That happens on the driver's own thread, perhaps after Python has shut down, which is why the
    callback is libc's and not ours.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    owner = checked(driver.cuUserObjectCreate(semaphore.value, post, 1, no_sync))
    checked(driver.cuGraphRetainUserObject(graph, owner, 1, move))
    return semaphore
