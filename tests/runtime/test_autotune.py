import json
import logging

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.backends import backend_for
from rtkernels.runtime import autotune, choose
from rtkernels.runtime.interfaces import DEFAULT_DEVICE
from tests.support import assert_close, device, fetch, host, normal, xp


class Pick(rk.Op):
    """Its result is the config that was chosen. Config n makes n launches."""

    seq_lens: rk.Spec
    configs: tuple[int, ...]

    def check(self):
        return rk.Spec((1,), "int32")

    def plan(self, result, device):
        config = choose(self.configs, lambda: self.seq_lens.shape, device)
        params = dict(page_indptr=self.seq_lens, last_page_len=config, seq_lens=result)
        kernel = rk.Kernel("kv_cache/paged_seq_lens.cu", THREADS=32)
        return [
            rk.Launch(kernel, grid=1, params=dict(params, num_requests=1, page_size=1))
        ] * config


def pick(configs=(90, 1, 60), size=2):
    return Pick.call(device(np.arange(size), "int32"), configs)


def picked(*args, **options):
    return int(fetch(pick(*args, **options))[0])


@pytest.fixture
def races(monkeypatch):
    """Counts the timings, which stand still: the second config takes the least."""
    times = []

    def time_us(work, stream):
        work()
        times.append([90.0, 1.0, 60.0][len(times) % 3])
        return times[-1]

    monkeypatch.setattr(backend_for(DEFAULT_DEVICE), "time_us", time_us)
    return lambda: len(times) // (3 * autotune.ROUNDS)


def test_the_winner_is_used_inside_the_block_alone_and_timed_once(tmp_path, races):
    assert picked() == 90
    with rk.autotune(tmp_path):
        assert (picked(), picked(), races()) == (1, 1, 1)
    assert picked() == 90
    with rk.autotune(tmp_path):
        assert (picked(), races()) == (1, 1)
        assert (picked(size=3), picked((5, 6, 7)), picked((4,)), races()) == (1, 6, 4, 3)


def test_blocks_that_share_a_file_keep_each_others_winners(tmp_path, races):
    with rk.autotune(tmp_path):
        pick()
        with rk.autotune(tmp_path):
            pick(size=3)
        pick(size=4)
    (file,) = tmp_path.iterdir()
    assert list(json.loads(file.read_text())["winners"].values()) == ["1"] * 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "\udcff",
        lambda text: "[1]",
        lambda text: text.replace('"version": 1', '"version": 0'),
        lambda text: text.replace('"1"', "[]"),
    ],
)
def test_a_damaged_or_older_file_is_ignored_and_replaced(tmp_path, races, caplog, damage):
    with rk.autotune(tmp_path):
        pick()
    (file,) = tmp_path.iterdir()
    intact = file.read_text()
    file.write_text(damage(intact), errors="surrogateescape")
    with rk.autotune(tmp_path):
        assert (picked(), races()) == (1, 2)
    assert caplog.text.count("ignoring the tuning file") == 1
    assert file.read_text() == intact


def test_a_stored_winner_that_is_not_legal_is_timed_again(tmp_path, races):
    with rk.autotune(tmp_path):
        pick()
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text().replace('"1"', '"2"'))
    with rk.autotune(tmp_path):
        assert (picked(), races()) == (1, 2)


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, races, caplog):
    (tmp_path / "file").touch()
    with rk.autotune(tmp_path / "file"):
        assert picked() == 1
    assert "cannot keep tuning results" in caplog.text


def test_nothing_runs_under_precompile(tmp_path, races):
    def tuned():
        with rk.autotune(tmp_path):
            assert picked() == 0

    assert (rk.precompile(tuned), races()) == (1, 0)


@pytest.mark.gpu
def test_a_capture_takes_known_winners_and_times_nothing(tmp_path, races):
    known, new = device(np.arange(2), "int32"), device(np.arange(3), "int32")
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream, rk.autotune(tmp_path):
        pick()
        stream.begin_capture()
        results = [Pick.call(array, (90, 1, 60)) for array in (known, new)]
        graph = stream.end_capture()
        graph.launch()
        assert ([int(fetch(result)[0]) for result in results], races()) == ([1, 90], 1)
        assert picked(size=3) == 1


def test_linear_is_tuned_with_real_timings_unless_batch_invariant(rng, tmp_path, caplog):
    x, weight = normal(rng, (4, 256), "bfloat16"), normal(rng, (64, 256), "bfloat16")
    with rk.autotune(tmp_path), caplog.at_level(logging.INFO, "rtkernels"):
        rk.linear(x, weight, batch_invariant=True)
        assert "tuned" not in caplog.text
        assert_close(rk.linear(x, weight), host(x) @ host(weight).T, atol=1e-3)
    assert "tuned linear(bfloat16[4, " in caplog.text
