"""examples/serve_batch.py against plain greedy decoding."""

import dataclasses
import functools
import re
import subprocess
import sys

from examples.llm import checkpoint
from examples.llm.engine import generate
from tests.support import ON_GPU, ROOT, checkout_environment

PROMPTS = ["ababababababa", "Hi", "one two one two one two one", "x", "zzzzzzzzzzzzzzz"]
MAX_TOKENS = 150 if ON_GPU else 16


@functools.cache
def answer_alone(prompt):
    config = checkpoint.read_config(ROOT / "examples" / "llm" / "tiny")
    model = checkpoint.load(config, checkpoint.random_reader())
    model = dataclasses.replace(model, batch_invariant=True)
    steps = generate(model, [list(prompt.encode())], max_tokens=MAX_TOKENS, seed=0, temperature=0.0)
    return " ".join(str(token) for (token,) in steps)


def serve(*arguments):
    script = ROOT / "examples" / "serve_batch.py"
    command = [sys.executable, script, "--random-weights", f"--max-tokens={MAX_TOKENS}", *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=checkout_environment()
    )
    assert result.returncode == 0, result.stderr[-2000:]
    steps = int(re.search(r"in (\d+) steps", result.stdout)[1])
    return dict(re.findall(r"> (.*)\n(.*)\n", result.stdout)), steps


def test_a_crowded_batch_gives_the_text_of_plain_greedy_decoding():
    pages, too_long = MAX_TOKENS // 8 + 2, "y" * 999
    answers, _ = serve("--slots=3", f"--pages={pages}", "--rows=12", too_long, *PROMPTS)
    assert answers.pop(too_long) == "(too long for the cache)"
    assert answers == {prompt: answer_alone(prompt) for prompt in PROMPTS}


def test_drafts_save_steps():
    answers, steps = serve("--slots=1", "--rows=16", PROMPTS[-1])
    assert answers == {PROMPTS[-1]: answer_alone(PROMPTS[-1])}
    assert steps < MAX_TOKENS
