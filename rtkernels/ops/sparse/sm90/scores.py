"""When and how Hopper scores an indexer's keys in FP8 (index_scores_sm90.cu)."""

from rtkernels.ops.common import wgmma
from rtkernels.ops.common.tiling import round_up
from rtkernels.ops.common.tma import has_whole_vectors
from rtkernels.ops.sparse.scores import Scorer, Scoring
from rtkernels.runtime import HOPPER, Device, DType, Implementation

MAX_HEAD_DIM = 128
SLICE_COLUMNS = 64
MAX_COLUMNS = 256  # their weights and two slices' sums take 128 registers
COLUMN_STEP = 8
STAGES = 4
PREFILL_BLOCKS_PER_SM, DECODE_BLOCKS_PER_SM = 3, 5


def refusal(scoring: Scoring, device: Device) -> str | None:
    problem = scoring.problem
    if not scoring.is_e4m3:
        return "q and the cache are not both e4m3"
    if problem.head_dim > MAX_HEAD_DIM:
        return "heads are larger than 128"
    if not all(map(has_whole_vectors, (problem.q, problem.k))):
        return "rows are not aligned to 16 bytes"
    return None


def _scorer(scoring: Scoring, device: Device) -> Scorer:
    head_columns = round_up(scoring.problem.heads, COLUMN_STEP)
    tokens, slices, blocks = 1, 1, DECODE_BLOCKS_PER_SM
    if scoring.problem.likely_max_queries > 1:
        tokens, blocks = max(SLICE_COLUMNS // head_columns, 1), PREFILL_BLOCKS_PER_SM
        slices = MAX_COLUMNS // SLICE_COLUMNS if head_columns <= SLICE_COLUMNS else 1
    form = wgmma.Form(tokens * head_columns, DType.float8_e4m3fn, DType.float8_e4m3fn)
    kernel = scoring.kernel(
        "sparse/sm90/index_scores_sm90.cu",
        wgmma.headers(form),
        THREADS=wgmma.WARPGROUP_SIZE,
        SLICES=slices,
        SLICE_TOKENS=tokens,
        STAGES=STAGES,
        HEAD_COLUMNS=head_columns,
        MIN_BLOCKS=blocks,
    )
    return kernel, slices * tokens


IMPLEMENTATION = Implementation("wgmma in FP8", _scorer, HOPPER, refusal)
