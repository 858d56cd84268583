"""The HTML report, in headless Chromium."""

import html
import json
import re
import subprocess

import pytest
from foreign_profiles import HOSTILE_NAME, kernel, span, write_trace
from reports import report

MARKUP = '<img src=x onerror="alert(1)"><!--<script>'
WATCH_FOR_ERRORS = """<script>
const problems = [];
addEventListener("error", (event) => problems.push(event.message));
addEventListener("securitypolicyviolation", (event) => problems.push(event.blockedURI));
window.alert = () => problems.push("a name ran as code");
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent);
const click = (selector, text) => all(selector).find((e) => e.textContent === text).click();
const hover = (element, share) => {
  const box = element.getBoundingClientRect();
  const place = {clientX: box.left + share * box.width, clientY: box.top + box.height / 2};
  element.dispatchEvent(new MouseEvent("mousemove", place));
  return texts("#tip")[0];
};
</script>"""


def browse(rig, arguments, script, dark=False):
    """Opens the page with no network, and returns what `script`, a function body, returns."""
    page = report(rig, *arguments, "--format", "html")
    assert len(page.encode()) < 5_000_000
    probe = f"""<pre id="answer"></pre><script>let result;
        try {{ result = (() => {{ {script} }})(); }} catch (e) {{ problems.push(e.stack); }}
        onload = () => (answer.textContent = JSON.stringify([problems, result]));</script>"""
    path = rig.new_path("report.html")
    path.write_text(page.replace("<body>", "<body>" + WATCH_FOR_ERRORS, 1) + probe)
    flags = ["--headless", "--no-sandbox", "--window-size=1300,900", "--dump-dom"]
    flags += ["--disable-gpu", "--no-first-run", "--disable-extensions"]
    flags.append(f"--user-data-dir={rig.new_path('chromium')}")
    if dark:
        flags.append("--blink-settings=preferredColorScheme=0")
    command = ["unshare", "--map-root-user", "--net", "chromium", *flags, path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    problems, result = json.loads(html.unescape(re.search('id="answer">(.*?)</pre>', dom)[1]))
    assert problems == []
    return result


def write_job(folder, ranks, slow_rank, steps=20):
    folder.mkdir()
    for rank in range(ranks):
        load = 5000 if rank == slow_rank else 1000
        events = []
        for step in range(steps):
            t = 10_000 * step
            events += [
                span("user_annotation", f"ProfilerStep#{step}", t, 10_000),
                span("python_function", "job/data.py(7): load", t, load),
                span("python_function", "job/train.py(9): step", t + load, 9000 - load),
                span("cpu_op", MARKUP, t + load, 30),
                span("cpu_op", HOSTILE_NAME, t + load + 30, 20),
                span("cuda_runtime", "cudaLaunchKernel", t + load + 1, 5, correlation=step),
                kernel("gemm", t + load + 100, 3000, step),
                kernel("ncclKernel_AllReduce", t + load + 3100, 6000 - load, 100 + step),
            ]
        write_trace(folder / f"node{rank}.pt.trace.json", events, rank=rank)
    return folder


def test_256_ranks_stay_readable(rig, tmp_path):
    script = """
        const canvas = all("#heat canvas")[0];
        const red = (y) => [...canvas.getContext("2d").getImageData(5, y, 1, 1).data];
        const labels = all("#heat svg > text").map((label) => label.getBoundingClientRect());
        const tops = labels.map((box) => box.top).sort((a, b) => a - b);
        return {findings: texts(".finding h3"), blamed: texts("#heat .blamed"),
                cells: [canvas.width, canvas.height], slow: red(137), usual: red(136),
                bars: all("#split rect").length, height: all("#heat")[0].offsetHeight,
                spacing: Math.min(...tops.slice(1).map((top, i) => top - tops[i])),
                overflows: document.documentElement.scrollWidth > innerWidth};"""
    page = browse(rig, [write_job(tmp_path / "job", 256, slow_rank=137, steps=16)], script)
    assert re.fullmatch(
        r"Rank 137 on \S+ holds up the others, in data.py:7 load", page["findings"][0]
    )
    assert page["blamed"] == ["rank 137"]
    assert (page["cells"], page["bars"]) == ([16, 256], 4 * 256)
    assert page["slow"][2] < 60 < 200 < page["usual"][2]
    assert page["spacing"] >= 11 and page["height"] < 700 and not page["overflows"]


@pytest.mark.slow
def test_1024_ranks_are_folded_around_the_culprit(rig, tmp_path):
    script = """
        const card = ".finding:first-of-type";
        return {lanes: texts(`${card} .lane .label`), blamed: texts(`${card} .lane text.blamed`),
                strips: ["#heat", "#split"].map((chart) => texts(`${chart} .blamed`)),
                heights: ["#heat", "#split", ".timeline"].map((part) => all(part)[0].offsetHeight),
                overflows: document.documentElement.scrollWidth > innerWidth};"""
    page = browse(rig, [write_job(tmp_path / "job", 1024, slow_rank=701, steps=8)], script)
    assert page["blamed"] == ["rank 701"] and page["strips"] == [["rank 701"]] * 2
    counts = [re.search(r"\((\d+)\)$", lane) for lane in page["lanes"] if lane != "rank 701"]
    assert sum(int(count[1]) for count in counts) == 1023 and len(counts) <= 20
    assert max(page["heights"]) < 700 and not page["overflows"]


def test_a_straggler_has_a_card_with_pictures_in_the_dark_too(rig, tmp_path):
    script = """
        const card = ".finding:first-of-type";
        const lanes = all(`${card} .lane .area`);
        const brightness = (name) => d3.rgb(getComputedStyle(document.body)[name]).hsl().l;
        return {lanes: texts(`${card} .lane .label`), blamed: texts(`${card} .lane text.blamed`),
                tips: [lanes[0], lanes[1]].map((lane) => hover(lane, 0.16)),
                excess: texts(`${card} .own .excess`), tip: hover(all(".own .excess")[0], 0.5),
                empty: all("figure").filter((f) => !f.querySelector("svg, .compared")).length,
                gain: texts(`${card} .gain`)[0], tabs: texts("#tables .choices button"),
                parts: all(".stack div").map((part) => [hover(part, 0.5), part.offsetWidth]),
                checked: texts("#checked li").length,
                isDark: brightness("backgroundColor") < 0.2 && brightness("color") > 0.8};"""
    page = browse(rig, [write_job(tmp_path / "job", 4, slow_rank=1)], script, dark=True)
    assert page["lanes"] == [f"rank {rank}" for rank in range(4)] and page["blamed"] == ["rank 1"]
    victim, culprit = page["tips"]
    assert victim.endswith(": 5 ms") and "10 ms, work 5 ms" in victim
    assert culprit.endswith("10 ms, work 9 ms")
    assert page["excess"] == ["data.py:7 load +80 ms"]
    assert "rank 1: 100 ms\nthe mean of 3 peers: 20 ms" in page["tip"]
    assert page["gain"].startswith("Mending it makes steps")
    assert {"step parts", "collectives"} <= set(page["tabs"])
    whole = sum(width for _, width in page["parts"])
    assert len(page["parts"]) > 1
    for tip, width in page["parts"]:
        assert float(re.search(r"([\d.]+)%$", tip)[1]) == pytest.approx(100 * width / whole, abs=1)
    assert page["empty"] == 0 and page["checked"] > 0 and page["isDark"]


def test_cards_draw_chains_circles_hangs_and_deaths_with_names_as_text(rig, tmp_path):
    script = f"const name = {json.dumps(MARKUP).replace('<', chr(92) + 'u003c')};"
    script += """
        const node = (label, is_at_fault) => ({label, is_at_fault, processes: 1});
        const arrow = (from, to) => ({from, to, where: name, time: 2e9, waits: 1});
        const lane = {label: name, process: name, host: name, processes: 1, steps: [], waits: [],
                      compilations: [], seen: {start: 0, end: 9e9}};
        const draw = (more) => {
          const finding = {kind: "absent", summary: name, evidence: [name], advice: name,
                           cause: "gil", gain: name, ...more};
          for (const picture of drawCard(d3.select("#findings").text(""), finding)) picture();
          const boxes = all(".node, .arrow text").map((one) => one.getBoundingClientRect());
          const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right &&
            a.top < b.bottom && b.top < a.bottom;
          return {figures: texts("figcaption"), badges: texts(".badges span"),
                  advice: texts(".advice span"), red: all(".arrow.blamed").length,
                  lefts: all(".node").map((one) => one.getBoundingClientRect().left),
                  images: all("img").length,
                  overlaps: boxes.some((a) => boxes.some((b) => meet(a, b))),
                  tips: all(".arrow, .area").map((element) => hover(element, 0.9))};
        };
        const ring = d3.range(10);
        return [
          {},
          {wait_graph: {nodes: [node("a", 1), node("b"), node("c")],
                        arrows: [arrow(1, 0), arrow(2, 1)]}},
          {wait_graph: {nodes: ring.map((i) => node(`rank ${i}`, 1)),
                        arrows: ring.map((i) => arrow(i, (i + 1) % 10))}},
          {timeline: {from: 0, length: 9e9, names: [], incident: {start: 1e9, end: 9e9},
                      lanes: [{...lane, open: {start: 1e9, end: 9e9, name}},
                              {...lane, ending: {time: 1e9, text: name}}]}},
        ].map(draw);"""
    plain, chain, circle, hang = cards = browse(rig, [write_trace(tmp_path / "t.json")], script)
    assert plain["figures"] == [] and plain["advice"] == [MARKUP]
    assert plain["badges"] == ["absent", "cause: the GIL", MARKUP]
    assert chain["lefts"] == sorted(chain["lefts"], reverse=True) and chain["red"] == 0
    assert chain["tips"][0] == f"b waits for a\n{MARKUP}\n2 s"
    assert circle["figures"] == ["Who waits for whom"] and circle["red"] == 10
    ends = [tip.splitlines()[-1] for tip in hang["tips"]]
    assert ends == [f"{MARKUP}, unfinished after 8 s", f"It {MARKUP}"]
    assert not any(card["overlaps"] or card["images"] for card in cards)


def test_tables_sort_flames_zoom_and_names_stay_text(rig, tmp_path):
    script = """
        const seen = {};
        click("#tables .choices button", "kernels");
        seen.kernels = [texts("td.name")];
        for (let i = 0; i < 2; ++i) {
          click("th button", "p50");
          seen.kernels.push(texts("td.name"));
        }
        click("#tables .choices button", "ops");
        seen.ops = texts("td.name");
        Object.assign(all("#tables input")[0], {value: "LAUNCH"}).dispatchEvent(new Event("input"));
        seen.filtered = texts("td.name");
        seen.frames = texts(".frame");
        click(".frame", "data.py:7 load");
        seen.zoomed = all(".frame").map((frame) => [frame.textContent, frame.style.width]);
        for (const button of all(".choices button")) button.click();
        seen.images = all("img").length;
        return seen;"""
    job = write_job(tmp_path / "job", 4, slow_rank=1)
    page = browse(rig, [job], script)
    order = ["ncclKernel_AllReduce", "gemm"]
    assert page["kernels"] == [order, order, order[::-1]]
    assert {MARKUP, HOSTILE_NAME} <= set(page["ops"]) and page["images"] == 0
    assert page["filtered"] == ["cudaLaunchKernel"]
    assert page["frames"] == ["all", "train.py:9 step", "data.py:7 load"]
    assert sorted(page["zoomed"]) == [["all", "100%"], ["data.py:7 load", "100%"]]
    assert "late change" in browse(
        rig, [job, "--baseline", write_job(tmp_path / "old", 4, None)], 'return texts("th");'
    )


def test_a_tree_10000_deep_with_no_steps(rig, tmp_path):
    calls = [span("python_function", "r.py(1): down", i, 2 * (10_000 - i)) for i in range(10_000)]
    arguments = [write_trace(tmp_path / "deep.json", calls), "--top", "0"]
    script = 'return [all(".frame").length, texts("#heat .hint")[0]];'
    frames, hint = browse(rig, arguments, script)
    assert frames > 9900
    assert "No whole step" in hint


def test_a_page_without_findings_says_what_was_checked(rig, tmp_path):
    steps = [span("user_annotation", f"ProfilerStep#{i}", 100 * i, 100) for i in range(6)]
    script = 'return ["#verdict", "#checked li", "#not_checked li"].map(texts);'
    verdict, checked, not_checked = browse(rig, [write_trace(tmp_path / "t.json", steps)], script)
    assert verdict[0].endswith("the cause may be in rank 1 of 2, which nobody captured.")
    assert checked == ["Slow steps: 1 process."]
    assert any("no GPU work was recorded" in line for line in not_checked)
