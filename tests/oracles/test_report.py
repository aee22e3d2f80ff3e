"""The report in headless Chromium, which has no network. Screenshots are left in target/tmp."""

import json
import shutil

import pytest
from conftest import ROOT, Repo
from huggingface_hub import ModelCard
from playwright.sync_api import sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
ANSWER = "</script><script>alert(2)</script><b>bold</b>"


@pytest.fixture(scope="module")
def report(repo, tmp_path_factory):
    own = Repo(tmp_path_factory.mktemp("report"))
    own.scruple("init .")
    own.scruple(f"import {repo / 'base'} -o base --no-checkout")
    own.scruple(f"import {repo / 'chat'} -o chat --parent base --no-checkout")
    own.scruple("battery add text -o text")
    (own / "sums.csv").write_text("question,answer\n" + "".join(f"{task} + 0,{task}\n" for task in range(40)))
    own.scruple("battery add match sums.csv -o sums")
    for name, mix, solved in (
        ("large.gguf", "Q8_0", 32),
        ("middle.gguf", "Q5_K_M", 31),
        (f"{MARKUP}.gguf", "Q4_0", 18),
    ):
        answers = ({"task_id": task + 1, "completion": str(task) if task < solved else ANSWER} for task in range(40))
        (own / "answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
        own.scruple(f"quantize chat --type {mix} --no-checkout --norm-margin 30% -o", name)
        own.scruple("eval --battery text --chunks 2 --context 128", name)
        own.scruple("eval --from answers.jsonl --battery sums --harness test", name)
        own.scruple("duel large.gguf", name)
    own.scruple("report -o report.html")
    yield own
    shutil.rmtree(own.root)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_draws_offline_and_keeps_markup_as_text(report, scheme, tmp_path):
    (tmp_path / "browser").write_text(
        f'#!/bin/sh\nexec unshare --user --map-root-user --net {shutil.which("chromium")} "$@"\n'
    )
    (tmp_path / "browser").chmod(0o755)
    with sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=tmp_path / "browser").new_page(color_scheme=scheme), []
        for event in ("pageerror", "dialog", "console", "request"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto((report / "report.html").as_uri())
        assert page.locator("h2").all_inner_texts() == ["Lineage", "Duels", "Standings", "Types", "Difference"]
        assert page.locator(".chart").count() == 2 and page.locator(".frontier").count() == 2

        page.get_by_text(f"large.gguf is better than {MARKUP}").last.click()
        lit = " ".join(page.locator(".node.lit text").all_text_contents())
        assert all(name in lit for name in ("base", "chat", "large.gguf", "sums")) and "middle" not in lit
        page.locator(".duel[open] details summary").first.click()
        assert ANSWER in page.locator(".duel[open] pre").all_inner_texts()
        assert page.locator("img, b").count() == 0 and events == ["request"]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.screenshot(path=ROOT / f"target/tmp/report-{scheme}.png", full_page=True)


def test_a_model_card_names_its_base_recipe_and_columns(repo):
    repo.scruple("quantize chat --type Q5_0 -o card.gguf --no-checkout")
    repo.scruple("eval card.gguf --battery text --chunks 1")
    card = ModelCard(repo.scruple("show card.gguf --card")["text"])
    assert card.data.base_model == ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert all(words in card.text for words in ("| PPL |", "| KLD |", "| Tasks | not measured", "Q5_0"))
