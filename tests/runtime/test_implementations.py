"""The pick among ranked implementations, and what `inspect` says about it."""

import re

import pytest

import rtkernels as rk
from rtkernels.runtime import Implementation, Ranking, Slower
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.runtime.implementations import RANKINGS, explaining
from rtkernels.runtime.recording import record
from rtkernels.tools import cli
from tests.conformance.examples import collect
from tests.support import ROOT

A100, H100, B200 = (TYPICAL_DEVICES[target] for target in ("sm_80", "sm_90", "sm_100"))


def named(name, *args, **kwargs):
    return Implementation(name, lambda size, device: name, *args, **kwargs)


def refuse_odd_or_small(size, device):
    return "it is odd" if size % 2 else Slower("it is small") if size < 8 else None


WIDE = named("wide", rk.Feature.wgmma | rk.Feature.tma, refuse_odd_or_small)
RANKING = Ranking("job", WIDE, named("paired", rk.Feature.clusters), named("plain"))
RANKINGS.remove(RANKING)  # or test_cards.py would look for its kernels


@pytest.mark.parametrize(
    ("size", "device", "expected"),
    [
        (8, H100, ["wide", "paired", "plain"]),
        (9, H100, ["paired", "plain"]),
        (2, H100, ["paired", "plain", "wide"]),
        (2, B200, ["paired", "plain"]),
        (8, A100, ["plain"]),
    ],
)
def test_those_that_fit_come_in_their_order(size, device, expected):
    assert list(RANKING.plans(size, device)) == expected
    assert RANKING.plan(size, device) == expected[0]


def test_nothing_below_the_pick_is_asked():
    def never(size, device):
        raise AssertionError

    ranking = Ranking("job", WIDE, Implementation("other", never, refusal=never))
    assert ranking.plan(8, H100) == "wide"


def test_none_fits():
    with pytest.raises(rk.DeviceError, match="A100 has no kernel for this job"):
        Ranking("job", WIDE).plan(8, A100)


def test_each_that_was_skipped_has_its_reason():
    with explaining() as verdicts:
        RANKING.plan(9, H100)
        RANKING.plan(8, A100)
    RANKING.plan(8, H100)
    assert [verdict.split("\n  skipped ") for verdict in verdicts] == [
        ["job: paired", "wide: it is odd", "plain: it ranks lower"],
        ["job: plain", "wide: it needs tma, wgmma", "paired: it needs clusters"],
    ]


@pytest.mark.parametrize(
    ("target", "reason"), [("sm_90", "there are at most 16 tokens"), ("sm_120", "it needs wgmma")]
)
def test_inspect_says_what_was_picked(capsys, target, reason):
    call = "linear(bfloat16[8, 256], bfloat16[64, 256])"
    assert cli.main(["inspect", call, "--target", target]) == 0
    picked, *skipped = capsys.readouterr().out.splitlines()
    assert picked == "product: mma.sync"
    assert f"  skipped wgmma: {reason}" in skipped


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("sm_100", {"find_cut_sm90", "short_decode", "softmax_sm90"}),
        ("sm_120", set()),
    ],
)
def test_later_cards_get_no_untried_kernel_and_of_hoppers_only_those_of_clusters(target, expected):
    names = set()
    for example in collect("FULL_SIZE"):
        call = example.function, example.args, example.kwargs
        kernels = [kernel for _, kernel in record(*call, device=TYPICAL_DEVICES[target])]
        names |= {kernel.name for kernel in kernels if kernel.file.count("/sm")}
        assert not re.search("CodeMma.(fp8|block)", repr(kernels))
    assert names == expected


def test_no_op_asks_for_a_generation_by_name():
    for path in (ROOT / "rtkernels" / "ops").rglob("*.py"):
        assert ".hopper" not in path.read_text(), path
