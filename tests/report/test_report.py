"""The page shows what the database holds, as text, and needs nothing else."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from runtime.examples import DECODE, DENSE, GPU, PEAKS, cli, plant, workload

from attn_tune.report.summaries import Failure, failures, knob_effects, progress
from attn_tune.space.config import Config
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, History, Trial

ODD = r"<script>$\nope$ & 漢</script>"


def trial(time_us, keys, stages=2, family="mma"):
    return Trial(Config.of(family, {"keys": keys, "stages": stages}), OK, time_us, 0.1)


def failed(status, error):
    return Trial(Config.of("mma", {"keys": 128, "stages": 2}), status, error=error)


def history(*trials, of=DECODE):
    return History(device=GPU, workload=of, fingerprint="old", trials=list(trials))


def plant_trials(of, *trials, device=GPU):
    with Database.writing(database_path()) as database:
        subject = database.subject(device, PEAKS, of, "old")
        for one in trials:
            database.add_trial(subject, one)


class Page(HTMLParser):
    def __init__(self, path="attn-tune-report.html"):
        super().__init__()
        self.tags, self.links, self.texts = [], [], {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data.strip())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_progress_counts_failed_trials():
    found = progress(history(failed("build", ""), trial(30, 16), trial(40, 32), failed("crash", ""), trial(10, 64)))
    np.testing.assert_array_equal(found, [np.nan, 3, 3, 3, 1])


def test_a_knob_is_compared_within_its_workload_and_family():
    first = history(trial(30, 16), trial(20, 16), trial(10, 32), trial(5, 16, family="simt"), failed("wrong", ""))
    second = history(trial(100, 16), trial(300, 32), of=DENSE)
    assert knob_effects([first, second]) == {"mma": {"keys": {16: [2, 1], 32: [1, 3]}}}


def test_failures_are_grouped_whatever_their_numbers():
    first = history(failed("timeout", None), failed("wrong", "off by 0.5"), trial(10, 16))
    second = history(failed("wrong", "off by 12"), of=DENSE)
    assert failures([first, second]) == [
        Failure("wrong", "mma", 2, ["decode", "dense"], "off by 0.5"),
        Failure("timeout", "mma", 1, ["decode"], ""),
    ]


@pytest.mark.filterwarnings("error")
def test_the_page_is_whole_and_names_stay_text():
    odd, device = replace(DECODE, name=ODD), replace(GPU, name=f"GPU {ODD}")
    plant_trials(odd, failed("build", f"error {ODD}"), trial(20, 16), trial(10, 32), device=device)
    plant(odd, trial(10, 32).config, device, "old")
    assert cli("report").stdout == "attn-tune-report.html\n"
    page = Page()
    assert page.tags.count("svg") == page.tags.count("figcaption") == 5
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)
    assert page.texts["h2"] == [f"GPU {ODD}"] and page.texts["pre"] == [f"error {ODD}"]
    assert {ODD, "keys"} <= set(page.texts["text"]) and {ODD, "10.0*", "2.00x"} <= set(page.texts["td"])
    assert sum(tip.startswith(ODD) for tip in page.texts["title"]) == 4


def test_devices_with_little_to_draw_and_only():
    plant(workload((0, 0), name="empty"), trial(10, 32).config, GPU, "old")
    plant_trials(DENSE, failed("crash", "gone"), device=replace(GPU, name="Other"))
    cli("report")
    assert Page().texts["h2"] == [GPU.name, "Other"]
    assert json.loads(cli("report", "--only", "den*", "-o", "some.html", "--json").stdout) == {"file": "some.html"}
    assert Page("some.html").texts["h2"] == ["Other"]
    assert "matches none" in cli("report", "--only", "nothing", status=2).stderr


def test_many_workloads_are_sampled_in_plots_and_whole_in_tables(monkeypatch):
    monkeypatch.setattr("attn_tune.report.drawing.MOST_MARKS", 2)
    for kv_len in (100, 200, 300):
        plant(workload((1, kv_len), name=f"w{kv_len}"), trial(10, 32).config, GPU, "old")
    cli("report")
    assert {tip[:4] for tip in Page().texts["title"] if tip[0] == "w"} == {"w100", "w300"}
    assert {"w100", "w200", "w300"} <= set(Page().texts["td"])


def test_nothing_to_report():
    assert "does not exist" in cli("report", "--db", "missing.db", status=2).stderr
    assert "no trials" in cli("report", status=2).stderr
    plant_trials(DECODE)
    assert "no trials" in cli("report", status=2).stderr
    assert list(Path().iterdir()) == []


def test_an_output_that_cannot_be_written():
    plant_trials(DECODE, failed("crash", "gone"))
    for output in (".", database_path()):
        assert f"cannot write the report to {output}" in cli("report", "-o", output, status=2).stderr
    assert "cannot write the report" in cli("report", "-o", database_path() / "report.html", status=1).stderr
