"""When and how Hopper scores an indexer's keys in FP8 (index_scores_sm90.cu)."""

from rtkernels.ops.common import wgmma
from rtkernels.ops.common.tiling import round_up
from rtkernels.ops.common.tma import has_whole_vectors
from rtkernels.ops.sparse.scores import Scorer, Scoring
from rtkernels.runtime import HOPPER, Device, DType, Implementation

MAX_HEAD_DIM = 128
MAX_COLUMNS = 128  # their sums and weights take 96 registers
COLUMN_STEP = 8
BLOCKS_PER_SM = 3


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
    tokens = MAX_COLUMNS // head_columns if scoring.problem.likely_max_queries > 1 else 1
    form = wgmma.Form(tokens * head_columns, DType.float8_e4m3fn, DType.float8_e4m3fn)
    kernel = scoring.kernel(
        "sparse/sm90/index_scores_sm90.cu",
        wgmma.headers(form),
        THREADS=wgmma.WARPGROUP_SIZE,
        TOKENS=tokens,
        HEAD_COLUMNS=head_columns,
        MIN_BLOCKS=BLOCKS_PER_SM,
    )
    return kernel, tokens


IMPLEMENTATION = Implementation("wgmma in FP8", _scorer, HOPPER, refusal)
