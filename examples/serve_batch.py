"""Answer many prompts by continuous batching, with n-gram speculation and a small paged cache.

One graph holds the whole step: scheduling, the model, sampling, verifying and drafting. The host
only replays it, reads finished tokens and refills the slots. The text is that of plain greedy
decoding, whatever the batch, the cache and the drafts.
"""

import argparse
import collections
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

from llm import checkpoint
from llm.arrays import SIMULATED, as_graph, upload, xp
from llm.engine import PAGE_SIZE
from llm.model import Array, Cache, Model
from llm.text import Numbers, Text

import rtkernels as rk
from rtkernels.serving import Batch, Status, Update

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    f"{task} {sentence}"
    for task in ("Repeat three times:", "Translate into French:", "Explain:")
    for sentence in ("The early bird catches the worm.", "A rolling stone gathers no moss.")
]


def run_step(model: Model, cache: Cache, batch: Batch, rows: int, stop_tokens: Array) -> None:
    batch, step = rk.serving.schedule_step(batch, max_tokens=rows, reserve_pages=1)
    logit_rows = step.output_rows.reshape(-1)
    logits = model.forward(step.tokens, cache, step.seq_lens, step.cu_seqlens_q, logit_rows)
    tokens = rk.sample(logits, seed=0, offset=0, temperature=0.0).reshape(step.output_rows.shape)
    batch = rk.serving.advance_batch(batch, step, tokens, stop_tokens=stop_tokens)
    rk.serving.ngram_draft(batch, min_ngram=2)


def one_step_ahead(replay: Callable[[], object]) -> Iterator[None]:
    """Each turn starts a step and waits for the one before, so the GPU always has work."""
    previous = None
    while True:
        replay()
        if previous:
            previous.synchronize()
        previous = None if SIMULATED else xp.cuda.get_current_stream().record()
        yield


def serve(
    model: Model,
    prompts: Sequence[Sequence[int]],
    stop_tokens: Sequence[int],
    options: argparse.Namespace,
) -> Iterator[list[Update]]:
    """The news after each step. A request's id is its index in `prompts`."""
    slots, max_len = options.slots, max(map(len, prompts)) + options.max_tokens
    model.check_length(max_len)
    batch = rk.serving.new_batch(
        upload(range(options.pages), "int32"),
        slots=slots,
        max_len=max_len,
        page_size=PAGE_SIZE,
        max_drafts=options.drafts,
    )
    shape = (2, len(model.layers), options.pages, PAGE_SIZE, model.kv_heads, model.head_dim)
    cache = Cache(*xp.empty(shape, model.embedding.dtype), batch.block_table)
    stops = upload(stop_tokens, "int32")
    mailbox = rk.serving.pinned_empty((slots, max_len + 2), "int32")
    reader = rk.serving.TokenReader(mailbox)

    def step() -> None:
        run_step(model, cache, batch, options.rows, stops)
        rk.serving.publish_tokens(batch, mailbox)

    steps = one_step_ahead(as_graph(step))
    waiting, free_slots = collections.deque(enumerate(prompts)), list(range(slots))
    while waiting or len(free_slots) < slots:
        while waiting and free_slots:
            index, prompt = waiting.popleft()
            request = dict(slots=free_slots.pop(), ids=index, max_new_tokens=options.max_tokens)
            rk.serving.add_requests(batch, upload(prompt, "int32"), **request)
        next(steps)
        updates = reader.poll()
        free_slots += [update.slot for update in updates if update.status != Status.RUNNING]
        yield updates


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    default = "(default: %(default)s)"
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    add("--model", help=f"a hub name or a folder (default: {MODEL})")
    add("--random-weights", action="store_true", help="read only --model's config, or a tiny one")
    add("--max-tokens", type=int, default=4 if SIMULATED else 200, help=f"of an answer {default}")
    add("--slots", type=int, default=4, help=f"requests at a time {default}")
    add("--pages", type=int, default=256, help=f"of {PAGE_SIZE} tokens, in the cache {default}")
    add("--rows", type=int, default=64, help=f"tokens in a step {default}")
    add("--drafts", type=int, default=3, help=f"for each request in a step {default}")
    options = parser.parse_args()
    if min(options.slots, options.pages, options.max_tokens) < 1 or not all(options.prompts):
        parser.error("--slots, --pages and --max-tokens must be at least 1, and no prompt empty")
    return options


def main() -> None:
    options = parse_arguments()
    random = options.random_weights
    name = options.model or (str(checkpoint.TINY) if random else MODEL)
    folder = checkpoint.find(name, with_weights=not random)
    text = Numbers() if random else Text(folder, chat=True)
    read = checkpoint.random_reader() if random else checkpoint.file_reader(folder)
    model = checkpoint.load(checkpoint.read_config(folder), read)
    model = dataclasses.replace(model, batch_invariant=True)

    prompts = [text.encode(prompt) for prompt in options.prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    step_times = []
    for updates in serve(model, prompts, list(text.stop_tokens), options):
        step_times.append(time.perf_counter())
        for index, _, tokens, status in updates:
            answers[index] += tokens
            if status == Status.REFUSED:
                print(f"> {options.prompts[index]}\n(too long for the cache)\n")
            elif status != Status.RUNNING:
                print(f"> {options.prompts[index]}\n{text.decode(answers[index])}\n", flush=True)
    seconds = step_times[-1] - step_times[0]
    print(f"{sum(map(len, answers))} tokens in {len(step_times)} steps and {seconds:.2f} s")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"serve_batch.py: {error}") from None
