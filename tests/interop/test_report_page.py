"""The HTML report, in headless Chromium."""

import html
import json
import re
import subprocess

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
</script>"""


def browse(rig, arguments, script):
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
