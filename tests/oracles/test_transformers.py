"""Logits and task outcomes against transformers, and the duel's test against SciPy."""

import json

import forward
import pytest
import torch
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM, AutoTokenizer

TASKS = 90


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)


def test_logits_of_real_models(repo, tmp_path):
    for name in ("chat", "gpt2"):
        model, tokenizer = load(repo / name)
        tokens = torch.tensor(tokenizer.encode((repo / "text").read_text()[:2000])[:150])
        (tmp_path / name).symlink_to(repo / name)
        forward.write_logits(model, tokens, tmp_path / f"{name}.safetensors")
    repo.check_forward(tmp_path)


def last_word(model, tokenizer, passage):
    prompt, whole = tokenizer.encode(passage.rsplit(" ", 1)[0]), torch.tensor(tokenizer.encode(passage))
    with torch.no_grad():
        logits = model(whole[None, :-1]).logits[0, len(prompt) - 1 :]
    answer = whole[len(prompt) :]
    return bool((logits.argmax(-1) == answer).all()), float(
        torch.nn.functional.cross_entropy(logits, answer, reduction="sum")
    )


def test_task_outcomes_and_the_duel(repo):
    passages = [json.loads(line)["text"] for line in (repo / "tasks").read_text().splitlines()[:TASKS]]
    outcomes = []
    for name in ("base", "gpt2"):
        model, tokenizer = load(repo / name)
        passed, losses = zip(*(last_word(model, tokenizer, passage) for passage in passages), strict=True)
        score = repo.scruple(f"eval {name} --battery tasks --limit {TASKS}")
        assert score["outcomes"] == list(passed)
        assert score["answer_ppl"] == pytest.approx(torch.tensor(losses).mean().exp().item(), rel=1e-4)
        outcomes.append(passed)
    pairs = list(zip(*outcomes, strict=True))
    only_a, only_b = pairs.count((True, False)), pairs.count((False, True))
    column = repo.scruple("duel base gpt2")["columns"][0]
    assert (column["only_a"], column["only_b"]) == (only_a, only_b) and only_a + only_b > 5
    assert column["p"] == pytest.approx(binomtest(only_a, only_a + only_b).pvalue, rel=1e-9)
