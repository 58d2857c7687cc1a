"""Tests a run's HTML report and its Prefect artifact."""

import math
from html.parser import HTMLParser

from tunegate.core.errors import GateBlocked
from tunegate.report.artifact import run_markdown
from tunegate.report.page import write_report
from tunegate.store.runs import AnswerPair, LossPoint, Metrics, Run

HOSTILE = '</td><script>document.title = "ran"</script><img src="http://127.0.0.1:9/x"> ![a](http://127.0.0.1:9/y)'
TOKEN = "hf_" + "aB3" * 12


def hostile_run():
    waivers = [{"rule": "smoke.stops", "reason": HOSTILE}]
    run = Run.new("bot", {"model": HOSTILE, "data": {"train": HOSTILE}, "gate": {"waivers": waivers}})
    record = run.record
    record.state, record.stage, record.stage_seconds = "blocked", "evaluate", {"plan": 1, "train": 9}
    record.gates["quality"] = GateBlocked.of("quality.case", HOSTILE, f"{HOSTILE} {TOKEN}", "Train more.").report
    record.answers = [AnswerPair(prompt=HOSTILE, base=HOSTILE, tuned=HOSTILE)]
    record.losses = [LossPoint(step=step, loss=loss) for step, loss in enumerate([4, 1, math.nan], start=1)]
    record.metrics, record.data_digest = Metrics(base_loss=2, tuned_loss=math.nan), "sha256:0"
    write_report(run)
    return run


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []


def test_the_verdict_comes_first_and_users_text_stays_text():
    run = hostile_run()
    page = Page(text := run.report.read_text())
    assert page.texts.index("Blocked at evaluate") < page.texts.index("Train more.") < page.texts.index("Stages")
    assert page.texts.count(HOSTILE) >= 6
    assert [tag for tag, attributes in page.tags if tag in ("script", "img") or "src" in attributes] == []
    assert dict(page.tags)["polyline"]["points"] == "200.0,0.0 400.0,120.0"
    summary = run_markdown(run.record)
    assert [part for part in ("<script", "![a]", TOKEN) if part in summary] == []
    assert all(
        part in summary for part in ("# bot: Blocked at evaluate", "4 `█▃` nan", "Waived smoke.stops", "sha256:0")
    )
    assert TOKEN not in text
