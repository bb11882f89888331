"""`rtkernels generate`, against transformers' own generation."""

import pytest
import tokenizers
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import rtkernels as rk
from rtkernels.tools import cli
from rtkernels.transformers._generation import Decoder
from tests.support import ON_GPU
from tests.torch_support import DEVICE
from tests.transformers.families import VOCABULARY, halved, tiny_model

PROMPT, COUNT = [5, 9, 3, 9], 6

pytestmark = pytest.mark.usefixtures("inference")


def saved(family, folder, **settings):
    """Its words are the numbers of its tokens."""
    model = tiny_model(family)
    model.generation_config = transformers.GenerationConfig(**settings)
    halved(model).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "5 {{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    return model


def answer(capsys, folder, *options):
    status = cli.main(["generate", str(folder), "9 3 9", f"--max-tokens={COUNT}", *options])
    output = capsys.readouterr()
    assert status == 0, output.err
    text, *_, summary = output.out.splitlines()
    return list(map(int, text.split())), summary


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2", "gpt_oss", "qwen3_next"])
def test_each_token_is_transformers_best(capsys, tmp_path, family):
    original = saved(family, tmp_path, repetition_penalty=1.5)
    tokens, summary = answer(capsys, tmp_path)
    assert summary.startswith(f"{COUNT} tokens")
    assert summary.endswith("tokens per second")
    assert ("in a CUDA graph" in summary) == (ON_GPU and family != "qwen3_next")
    sequence = torch.tensor([PROMPT + tokens], device=DEVICE)
    logits, penalize = original(sequence).logits, transformers.RepetitionPenaltyLogitsProcessor(1.5)
    for length, token in enumerate(tokens, len(PROMPT)):
        scores = penalize(sequence[:, :length], logits[:, length - 1])[0]
        assert scores[token] > scores.max() - 0.1 * scores.std()


def test_sampling_follows_the_seed_and_ends_at_a_stop_token(capsys, tmp_path):
    saved("llama", tmp_path, do_sample=True, temperature=5.0)
    first, again, other = (answer(capsys, tmp_path, f"--seed={seed}")[0] for seed in (1, 1, 2))
    assert first == again != other
    assert answer(capsys, tmp_path, "--top-k=-1")[0] == answer(capsys, tmp_path, "--top-k=0")[0]
    assert (
        answer(capsys, tmp_path, "--top-k=1")[0] == answer(capsys, tmp_path, "--temperature=0")[0]
    )
    settings = dict(do_sample=True, temperature=5.0, eos_token_id=[first[2]])
    transformers.GenerationConfig(**settings).save_pretrained(tmp_path)
    assert answer(capsys, tmp_path, "--seed=1")[0] == first[: first.index(first[2]) + 1]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2"])
def test_a_step_is_the_same_launches_at_every_length(family):
    """So a graph may replay it: nothing that it does depends on the host's state."""
    model = rk.transformers.patch(halved(tiny_model(family)))
    decoder = Decoder(model, PROMPT, COUNT, transformers.GenerationConfig(), seed=0)
    first, *_, last = (make_fx(lambda: decoder.step())().code for _ in range(3))
    assert first == last
    assert "_local_scalar_dense" not in first


@pytest.mark.parametrize("count", [1, 2, 4])
def test_every_step_lies_between_the_first_token_and_the_last(count):
    """Else the speed, which is taken between them, would be too high."""
    model, events = rk.transformers.patch(halved(tiny_model("llama"))), []
    decoder = Decoder(model, PROMPT, COUNT, transformers.GenerationConfig(), seed=0)
    for _ in decoder.tokens(count, lambda: events.append("step")):
        events.append("token")
    assert events[0] == events[-1] == "token"
    assert (events.count("token"), events.count("step")) == (count, count - 1)


def test_bad_input_gets_a_message(capsys, tmp_path):
    saved("llama", tmp_path)
    for arguments, message in [
        ([tmp_path / "missing", "1"], "there is no"),
        ([tmp_path, ""], "not empty"),
        ([tmp_path, "1", "--top-p=90"], "--top-p is 90.0; expected 0 to 1"),
        ([tmp_path, "1", "--temperature=nan"], "--temperature is nan"),
        ([tmp_path, "1", "--quantize=int3"], "quantize is 'int3'"),
        ([tmp_path, "1 " * 64], "the model's limit is 64"),
    ]:
        assert cli.main(["generate", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


def test_tune_takes_a_model(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("RTKERNELS_TUNING_DIR", str(tmp_path / "tuning"))
    saved("llama", tmp_path / "model")
    assert cli.main(["tune", str(tmp_path / "model"), "--max-tokens=1"]) == 0
    *calls, last = capsys.readouterr().out.splitlines()
    assert {line.partition("(")[0] for line in calls} == {"linear"}
    assert last.startswith(f"The winners are in {tmp_path / 'tuning'}")
