"""`rtkernels tune` and `bench`, and what later processes make of the winners."""

import concurrent.futures
import json
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime import source, tuning_file
from rtkernels.runtime.choosing import CHOOSER, setting
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.implementations import RANKINGS, explaining
from rtkernels.runtime.recording import record
from rtkernels.tools import bench, cli
from rtkernels.tools.call_text import CallText
from rtkernels.tools.comparison import difference
from tests.runtime.on_trial import RANKING, Seven
from tests.support import ROOT, device, fetch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RTKERNELS_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


def seven(ways, size=2):
    return f"--call=tests.runtime.on_trial.Seven.call(int32[{size}], {ways!r})"


def restart():
    tuning_file._read_once.cache_clear()
    Seven._plans.clear()


def picked(ways, run=lambda call, indptr: fetch(call(indptr))):
    """The implementation that a new process would use."""
    restart()
    with explaining() as verdicts:
        assert run(lambda indptr: Seven.call(indptr, ways), device([0, 1], "int32"))[0] == 7
    return verdicts[0].split()[1]


def test_only_a_candidate_that_is_right_wins_and_then_needs_no_block(capsys, monkeypatch, tmp_path):
    everything, faulty = "right wrong idle hangs dies", "wrong idle"
    with rk.autotune():
        assert picked(everything) == "portable"
    calls = seven(everything), seven(faulty, 3)
    assert cli.main(["tune", *calls, "--seconds=8"]) == 0
    output = capsys.readouterr().out
    for line in [
        "us with right, from",
        "FAILED wrong: 1 of 1 elements differ",
        "FAILED idle: 1 of 1 elements differ",
        "FAILED hangs: it did not end within 8 s",
        "FAILED dies: the process died with status 9",
    ]:
        assert line in output
    assert [picked(ways) for ways in (everything, faulty, "right")] == ["right", *["portable"] * 2]
    assert picked(everything, lambda call, x: jax.jit(call)(jax.numpy.asarray(fetch(x)))) == "right"
    with rk.autotune(tmp_path / "other"):
        assert picked(everything) == "right"
    with monkeypatch.context() as patch:
        patch.setenv("RTKERNELS_PORTABLE", "1")
        assert picked(everything) == "portable"
    monkeypatch.setattr(source, "digest", lambda: "upgraded")
    assert picked(everything) == "portable"


def test_a_later_call_of_the_kind_can_undo_a_trial_and_doctor_asks_for_one(capsys, monkeypatch):
    monkeypatch.setattr("rtkernels.tools.doctor.RANKINGS", [*RANKINGS, RANKING])
    assert cli.main(["doctor"]) == 0
    assert ("fickle" in capsys.readouterr().out) != rk.device_info().hopper
    assert cli.main(["tune", seven("fickle"), seven("fickle", 3)]) == 0
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert "with fickle" in first
    assert "no candidate was right" in second
    assert picked("fickle") == "portable"
    assert cli.main(["doctor"]) == 0
    assert "fickle" not in capsys.readouterr().out


def test_the_tiles_of_a_product_with_a_residual_are_tuned_from_a_file(tmp_path, folder, capsys):
    calls = tmp_path / "calls.txt"
    call = "linear(bfloat16[tokens, 256], bfloat16[64, 256], residual=bfloat16[tokens, 64])"
    calls.write_text(f"# One layer\r\n\r\n  {call}\r\n", "utf-8-sig")
    assert cli.main(["tune", f"--calls={calls}", "--max-tokens=2"]) == 0
    assert "FAILED" not in capsys.readouterr().out
    (file,) = folder.iterdir()
    assert [w[:6] for w in json.loads(file.read_text())["winners"].values()] == ["Tiles("] * 2


def test_stored_tiles_serve_a_range_of_token_counts(folder):
    weight, card = rk.Spec((64, 256), "bfloat16"), rk.device_info()

    def kernels():
        return record(rk.linear, (rk.Spec((8, 256), "bfloat16"), weight), device=card)

    def store_last(choice):
        tuning_file.TuningFile(folder, card).add({choice.entry: choice.options[-1]})
        return choice.options[-1]

    default = kernels()
    with setting(CHOOSER, store_last):
        last = kernels()
    restart()
    assert kernels() == last != default
    ones = device(np.ones((64, 256)), "bfloat16")
    for tokens, is_planned in [(5, True), (6, True), (7, False), (8, False)]:
        with explaining() as verdicts:
            assert (fetch(rk.linear(ones[:tokens], ones)) == 256).all()
        assert bool(verdicts) == is_planned


def test_writers_keep_each_others_winners(folder):
    card = rk.device_info()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        pool.map(lambda i: tuning_file.TuningFile(folder, card).add({str(i): ""}), range(200))
    assert len(tuning_file.TuningFile(folder, card).winners) == 200


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_ended_leaves_no_process(ending):
    command = [sys.executable, "-m", "rtkernels", "tune", seven("right"), seven("hangs")]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        signal.signal(signal.SIGINT, before)
        assert "with right" in process.stdout.readline()
        process.send_signal(ending)
        _, errors = process.communicate(timeout=120)  # the child holds these pipes too
    assert ending != signal.SIGINT or errors.strip() == "rtkernels tune: interrupted"
    assert picked("right") == "right"


def test_calls_take_our_prefix_sums_and_lossless_weights():
    text = "rk.linear(bfloat16[2 * tokens + 1, 64], quantize(bfloat16[32, 64], rk.LOSSLESS))"
    results = []
    record(lambda: results.append(CallText(text, 4).on_specs()), device=rk.device_info())
    assert results[0].shape == (9, 32)


def test_bench_prints_a_table_and_stores_nothing(folder, capsys):
    assert cli.main(["bench", seven("right wrong"), "--call=rmsnorm(float32[1, 256])"]) == 0
    _, _, heading, _, trial, plain = capsys.readouterr().out.splitlines()
    assert heading == "| Call | Untuned | Tuned | With | On trial |"
    assert "| right | right " in trial
    assert "FAILED wrong" in trial
    assert plain.endswith("| the default |  |")
    assert not folder.exists()


@pytest.mark.parametrize("name", bench.CALLS)
def test_the_calls_of_bench_can_be_planned(name):
    assert record(CallText(bench.CALLS[name]).on_specs, device=TYPICAL_DEVICES["sm_120"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a model"),
        (["--calls=missing.txt"], "No such file"),
        (["--calls=FILE"], "line 2: weight has shape"),
        (["--call=rmsnorm(float32[4] - 1)"], "neither a literal nor"),
        (["--call=rmsnorm(float32[4])", "--seconds=0"], "--seconds between"),
        (["--call=gather_rows(float32[4, 8], int32[2] + 9)"], "expected at most 3"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, message):
    file = tmp_path / "calls.txt"
    file.write_text("rmsnorm(float32[4])\nlinear(float16[4, 8], float16[4, 9])")
    assert cli.main(["tune", *(a.replace("FILE", str(file)) for a in arguments)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("got", "is_right"),
    [
        ([1.01, 0.01, -np.inf, np.nan], True),
        ([1.1, 0.0, -np.inf, np.nan], False),
        ([1.0, 0.1, -np.inf, np.nan], False),
        ([1.0, np.nan, -np.inf, np.nan], False),
        ([1.0, 0.0, np.inf, np.nan], False),
        ([1.0, 0.0, -np.inf, 0.0], False),
    ],
)
def test_each_element_is_held_to_its_own_rows_size(got, is_right):
    large = [900.0] * 4
    wanted = np.array([[1.0, 0.0, -np.inf, np.nan], large], "float16")
    assert (difference([np.array([got, large], "float16")], [wanted]) is None) == is_right


@pytest.mark.parametrize(
    ("count", "error", "is_right"), [(2, 0.3, True), (3, 0.3, False), (1, 1.1, False)]
)
def test_after_a_quantized_intermediate_only_a_few_may_stray(count, error, is_right):
    wanted = np.ones(100, "float32")
    got = wanted + np.float32(error) * (np.arange(100) < count)
    assert (difference([got], [wanted], may_stray=True) is None) == is_right
    assert difference([got], [wanted])


@pytest.mark.other_cards
def test_fp8_experts_pass_their_trial(capsys, monkeypatch):
    monkeypatch.setenv("RTKERNELS_TARGET", "sm_89")
    weights = (f"quantize(bfloat16[4, 256, {depth}], FP8_BLOCK)" for depth in (256, 128))
    routing = "float32[64, 2], int32[64, 2] % 4"
    call = f"fused_moe(bfloat16[64, 256], {', '.join(weights)}, {routing}, input_quant=FP8_GROUP)"
    assert cli.main(["bench", f"--call={call}"]) == 0
    assert re.search(r"\| FP8 mma.sync [\d.]+ \|$", capsys.readouterr().out)
