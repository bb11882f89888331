"""Each implementation that these cards would get compiles, fits, and spills in no main loop.

test_compile.py does that for every variant of sm_80 and sm_90.
"""

import functools
import itertools

import pytest

import rtkernels as rk
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.ops.linear import occupancy, portable_choice
from rtkernels.ops.linear.api import Linear
from rtkernels.ops.quant import lossless
from rtkernels.runtime.choosing import CHOOSER, setting
from rtkernels.runtime.device import TYPICAL_DEVICES, stand_in
from rtkernels.runtime.implementations import RANKINGS, explaining
from rtkernels.runtime.recording import record
from rtkernels.runtime.source import KERNELS
from rtkernels.tools import bench
from rtkernels.tools.call_text import CallText
from tests.machine_code import main_loops, spills_in_main_loops

TARGETS = ["sm_86", "sm_89", "sm_100", "sm_120"]
_QKV, _GATES = "bfloat16[{0}, 32, 128], " * 3, "float32[{0}, 32], " * 2
CALLS = [
    "grouped_linear(quantize(bfloat16[4096, 2048], FP8_GROUP),"
    " quantize(bfloat16[8, 768, 2048], FP8_BLOCK), int32[9])",
    "grouped_linear(quantize(bfloat16[4096, 2048], NVFP4),"
    " prepare_weight(quantize(bfloat16[8, 768, 2048], NVFP4)), int32[9])",
    "linear(bfloat16[4096, 4096], bfloat16[4096, 4096])",
    *bench.CALLS.values(),
    "mla_attention(bfloat16[256, 128, 512], bfloat16[256, 128, 64], bfloat16[999, 64, 576],"
    " int32[256, 16], int32[256], scale=0.1)",
    f"gated_delta_rule({(_QKV + _GATES).format(64)} float32[64, 32, 128, 128])",
    f"gated_delta_rule({(_QKV + _GATES).format(4096)} float32[4, 32, 128, 128],"
    " cu_seqlens=int32[5])",
    "indexer_select(bfloat16[8, 64, 128], float32[8, 64], bfloat16[999, 64, 128], int32[8, 128],"
    " int32[8], top_k=2048)",
    "sample(float32[512, 128256], seed=0, offset=0, top_p=0.9)",
    *(f"softmax(float32[64, {width}])" for width in (128256, 2**20)),
    *(f"filter_logits(float32[{rows}, 128256], top_p=0.9)" for rows in (8, 512)),
]
# These only prepare or finish a call, and test_compile.py builds them for these cards.
ASIDE = "quant/", "linear/prepare", "moe/list", "attention/merge", "sampling/summ", "sampling/write"


def offered(target):
    features = TYPICAL_DEVICES[target].features
    return [
        (r.job, each.name) for r in RANKINGS for each in r.implementations if each.needs in features
    ]


@functools.cache
def picks(target, trial):
    """The kernels of the first call in which each is picked, if only that trial was won."""
    found = {}
    with setting(CHOOSER, lambda choice: trial if trial in choice.options else choice.options[0]):
        for text in CALLS:
            with explaining() as verdicts:
                launched = record(CallText(text).on_specs, device=TYPICAL_DEVICES[target])
            kernels = [kernel for _, kernel in launched if not kernel.file.startswith(ASIDE)]
            for verdict in verdicts:
                found.setdefault(tuple(verdict.splitlines()[0].split(": ")), kernels)
    return found


@functools.cache
def compiled(kernel, target):
    return compile_offline(kernel, TYPICAL_DEVICES[target])


def kernels_of(target, job, name):
    return picks(target, None).get((job, name)) or picks(target, name).get((job, name), [])


@pytest.mark.parametrize(("target", "job", "name"), [(t, *e) for t in TARGETS for e in offered(t)])
def test_an_implementation(target, job, name):
    kernels = kernels_of(target, job, name)
    assert kernels, "no call reaches it"
    for kernel in kernels:
        report = compiled(kernel, target)
        assert report.warnings == [], kernel
        assert report.shared_bytes <= TYPICAL_DEVICES[target].shared_bytes, kernel
        assert spills_in_main_loops(report) == 0, kernel


def test_those_reach_the_files_of_later_cards():
    files = {path.relative_to(KERNELS).as_posix() for path in KERNELS.glob("*/sm100/*.cu")}
    for target in "sm_100", "sm_120":
        assert files <= {k.file for each in offered(target) for k in kernels_of(target, *each)}


def test_an_h100_can_run_those_in_place_of_sm_120():
    h100, (kernel,) = (
        TYPICAL_DEVICES["sm_90"],
        kernels_of("sm_120", "product", "mma.sync fed by TMA"),
    )
    report = compile_offline(kernel, stand_in(h100, TYPICAL_DEVICES["sm_120"]), h100)
    assert report.warnings == []
    assert ".target sm_90\n" in report.ptx
    assert ".3d.shared::cta.global" in report.ptx


@pytest.mark.parametrize(
    ("target", "name"),
    [("sm_89", "FP8 mma.sync"), ("sm_120", "block-scaled mma.sync")],
)
def test_a_native_products_loop_decodes_nothing(target, name):
    (kernel,) = kernels_of(target, "product", name)
    (loop,) = main_loops(compiled(kernel, target).cubin)
    assert (loop["QMMA"], loop["HMMA"], loop["F2FP"]) == (64, 0, 0)


_PAGES = "int32[64, 256], int32[64]"
_MLA = (
    "mla_attention(bfloat16[64, {0}, 512], bfloat16[64, {0}, 64], {1}, " + _PAGES + ", scale=0.1)"
)
_WIDE = "paged_attention(bfloat16[64, 512, 32, 256], {0}, {0}, " + _PAGES + ")"


@pytest.mark.parametrize(
    "text",
    [
        _WIDE.format("bfloat16[999, 16, 8, 256]"),
        _WIDE.format("quantize(bfloat16[999, 16, 8, 256], FP8_TENSOR)"),
        _MLA.format(16, "bfloat16[999, 64, 576]"),
        _MLA.format(128, "quantize(bfloat16[999, 64, 576], FP8_ROW)"),
    ],
    ids=["prefill", "fp8-prefill", "mla", "fp8-mla"],
)
def test_wide_heads_keep_eight_warps_on_a_small_sm(text):
    device = TYPICAL_DEVICES["sm_89"]
    launched = record(CallText(text).on_specs, device=device)
    (kernel,) = (kernel for _, kernel in launched if kernel.name == "attention")
    report = compiled(kernel, "sm_89")
    assert device.holds_enough_warps(kernel.constants["THREADS"] // 32, report.shared_bytes)
    assert spills_in_main_loops(report) == 0


def in_format(array, format):
    if format == rk.LOSSLESS:
        return lossless.pack(array, lossless.MeasureRows.call(array)[0], 0)
    return rk.quantize(array, format) if format else array


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_product_keeps_eight_warps_on_a_small_sm(monkeypatch, batch_invariant):
    device, seen = TYPICAL_DEVICES["sm_86"], []

    def plan(op, y, device):
        problem = op._problem(op.x, y)
        tiles = portable_choice.configs(problem, device)
        seen.append(tiles and all(occupancy.is_filling(each, problem, device) for each in tiles))
        return []

    def products():
        zeros = rk.Format("int8", (1, 16), zero_point=True)
        weights = None, rk.LOSSLESS, rk.FP8_BLOCK, rk.INT4_GROUP, rk.NVFP4, rk.Format("int2"), zeros
        pairs = [(None, w) for w in weights] + [(f, f) for f in (rk.MXFP8, rk.NVFP4, zeros)]
        for formats, tokens in itertools.product(pairs, (1, 16, 32, 64, 4096)):
            arrays = (rk.Spec((rows, 4096), "bfloat16") for rows in (tokens, 4096))
            rk.linear(*map(in_format, arrays, formats), batch_invariant=batch_invariant)

    monkeypatch.setattr(Linear, "plan", plan)
    record(products, device=device)
    assert seen == [True] * 50
