import concurrent.futures
import os
import tempfile
from pathlib import Path

import pytest

import rtkernels as rk
from tests.support import device, output_of, start_python, xp


def test_counts_grow_with_each_post():
    cache = xp.zeros((0, 4), "float16")
    with rk.serving.LayerSignal(3) as signal:
        for layer in (2, device(2), device(3), device(-1), device([0])):
            assert signal.post(cache, layer=layer) is cache
        signal.wait(layer=0, step=1)
        assert signal.steps() == [1, 0, 2]
        with pytest.raises(TimeoutError, match="layer 1 is at step 0 of 1"):
            signal.wait(layer=1, step=1, timeout=0.01)
        with pytest.raises(ValueError, match="layer is 3"):
            signal.post(cache, layer=3)
    for call in (signal.steps, lambda: signal.post(cache, layer=0)):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_another_process_waits_without_a_gpu():
    path = Path(f"/dev/shm/rtkernels-test-{os.getpid()}")
    code = f"""
        import sys
        import rtkernels as rk
        with rk.serving.LayerSignal.open({str(path)!r}) as signal:
            signal.wait(layer=1, step=2)
            print(signal.steps(), "cupy" in sys.modules)
    """
    with rk.serving.LayerSignal(2, path=path) as signal:
        with pytest.raises(FileExistsError):
            rk.serving.LayerSignal(2, path=path)
        reader = start_python(code)
        for layer in (0, 1, 1):
            signal.post(xp.zeros(1, "float16"), layer=layer)
        assert output_of(reader) == "[1, 2] False\n"
    assert not path.exists()


@pytest.fixture
def home(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("HOME", folder)
        yield Path(folder)


def test_a_dead_writer_counts_for_nothing_and_can_be_replaced(home):
    with rk.serving.LayerSignal(1, path="~/signal") as first:
        first.post(xp.zeros(1, "float16"), layer=0)
        early = rk.serving.LayerSignal.open("~/signal")
        early.wait(layer=0, step=1)
        left_behind = (home / "signal").read_bytes()
    assert early.steps() == [1]  # one that closed did finish its steps
    (home / "signal").write_bytes(left_behind)
    readers = early, rk.serving.LayerSignal.open("~/signal")
    for reader in readers:
        with pytest.raises(TimeoutError):
            reader.wait(layer=0, step=1, timeout=0.01)
    with rk.serving.LayerSignal(1, path="~/signal") as second:
        assert [reader.steps() for reader in readers] == [[0], [0]]
        second.post(xp.zeros(1, "float16"), layer=0)
        for reader in readers:
            reader.wait(layer=0, step=1)
    assert not list(home.iterdir())


def test_a_reader_may_come_first(home):
    with pytest.raises(FileNotFoundError):
        rk.serving.LayerSignal.open(home / "signal")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reader = pool.submit(rk.serving.LayerSignal.open, home / "signal", timeout=60)
        with rk.serving.LayerSignal(2, path=home / "signal"):
            assert reader.result().steps() == [0, 0]


def test_a_file_of_another_kind_is_refused_and_kept(tmp_path):
    (tmp_path / "notes").write_text("8 bytes.")
    with pytest.raises(ValueError, match="not the file of a LayerSignal"):
        rk.serving.LayerSignal.open(tmp_path / "notes")
    with pytest.raises(FileExistsError):
        rk.serving.LayerSignal(1, path=tmp_path / "notes")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["8 bytes."]


@pytest.mark.gpu
def test_a_replayed_signal_follows_the_transfer_before_it():
    cache, pages = xp.zeros((512, 32768), "uint8"), xp.arange(512)
    host_pool = rk.serving.pinned_empty(cache.shape, cache.dtype)
    with rk.serving.LayerSignal(1) as signal, xp.cuda.Stream() as stream:
        stream.begin_capture()
        rk.serving.transfer_kv(cache, host_pool, pages, pages)
        signal.post(cache, layer=0)
        graph = stream.end_capture()
        for step in range(1, 4):
            cache.fill(step)
            graph.launch(stream)
            signal.wait(layer=0, step=step)
            assert (host_pool[::-1, -1] == step).all()
