"""The dashboard as a user meets it: real runs, the real server and a real browser."""

import random
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import layerscope
from layerscope._cli import app
from layerscope._dashboard.report.build import build_report
from layerscope._store.reader import RunReader
from tests.store.synthetic import events, figure, new_writer, stats, table_of

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

STEPS, ONSET, PAUSED = 60, 40, range(10, 14)
ROWS = ["first", "relu", "middle", "head", "(model)"]
HOSTILE = "<img src=x onerror=alert(1)>'; DROP TABLE stats;-- &run=#"
LONG, UNRECORDED = 240, range(150, 156)
DENSE, SPARSE = (f"transformer-sweep-with-a-long-name-every{n}" for n in (1, 7))
TASKS = random.Random(0).choices("ab", k=LONG)
PATHS = [
    f"language_model.{half}.layers.{block}.post_attention_feed_forward.down_projection.weight"
    for half in ("encoder", "decoder")
    for block in range(3)
]
FAULTY = PATHS[4]


def make_model(middle="middle"):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module("first", torch.nn.Linear(8, 16))
    model.add_module("relu", torch.nn.ReLU())
    model.add_module(middle, torch.nn.Linear(16, 16))
    model.add_module("head", torch.nn.Linear(16, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def train_step(model, optimizer, rec):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    rec.log(loss=loss)
    return loss.item()


def record(path, *, onset=None):
    model, optimizer = make_model()
    losses = []
    model.middle.register_forward_hook(
        lambda _, __, output: output * torch.nan if len(losses) == onset else None
    )
    with layerscope.watch(model, optimizer, path=path, snapshot_every=20) as rec:
        rec.metric("grad")(positive)
        for step in range(STEPS):
            rec.mark(task="ab"[step // 5 % 2])
            if step == PAUSED.start:
                rec.pause()
            if step == PAUSED.stop:
                rec.resume()
            losses.append(train_step(model, optimizer, rec))
    return losses


def positive(tensor):
    return (tensor > 0).float().mean()


@contextmanager
def serving(path):
    command = [sys.executable, "-m", "layerscope", "ui", str(path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def losses(folder):
    record(folder / "failed", onset=ONSET)
    return record(folder / "healthy")


@pytest.fixture(scope="module")
def url(browser, folder, losses):
    (folder / "broken").mkdir()
    (folder / "broken" / "run.json").write_text("{")
    with serving(folder) as address:
        yield address


@pytest.fixture
def visit(page, url):
    def visit(address=url, **state):
        page.goto("about:blank")
        page.goto(f"{address}#{urlencode(state)}")
        settle(page)

    return visit


@pytest.fixture(scope="module")
def mixed(folder, url):
    """Runs with long names and several tags, of which one has only every seventh step."""
    for name, every in ((DENSE, 1), (SPARSE, 7), ("unique", 1)):
        steps = np.array([step for step in range(0, LONG, every) if step not in UNRECORDED])
        writer = new_writer(folder / name)
        names, nans = np.tile(PATHS, len(steps)), np.zeros((len(steps), len(PATHS)))
        nans[steps >= 200, PATHS.index(FAULTY)] = every == 1
        layers = [path.rpartition(".")[0] for path in names]
        rows = stats(steps, len(PATHS), kind="weight", name=names, layer=layers, nans=nans.ravel())
        writer.append("stats", rows)
        loss = {"source": "user", "name": "loss", "value": figure(steps, every)}
        writer.append("scalars", table_of("scalars", step=steps, **loss))
        tags = ({"task": TASKS[s], "epoch": s // 20, "odd": s % 2} for s in range(LONG))
        if name == "unique":
            tags = ({"uid": step} for step in range(LONG))
        tensors = [{"role": "weight", "name": p, "layer": p.rpartition(".")[0]} for p in PATHS]
        marks = [(step, "tags", {"tags": own}) for step, own in enumerate(tags)]
        writer.append("events", events((0, "tensors", {"tensors": tensors}), *marks))
        writer.close()


@pytest.fixture(scope="module", params=["served", "report"])
def address(request, folder, url, mixed):
    if request.param == "served":
        return url
    html, _ = build_report(RunReader(folder / DENSE), RunReader(folder / SPARSE))
    (folder / "r.html").write_bytes(html)
    return (folder / "r.html").as_uri()


def settle(page):
    """Wait until the page shows what its hash asks for."""
    frames = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
    page.evaluate(frames)
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("main")).not_to_contain_text(re.compile("Looking for|Comparing with"))
    page.evaluate(frames)


def state_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def point(area, step, down=0.5, first=0, last=STEPS - 1):
    # A live run's plot can be replaced between finding it and measuring it.
    box = next(filter(None, (area.bounding_box() for _ in range(5))))
    across = (step - first + 0.5) / (last - first + 1)
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def read(page, area, *where, **steps):
    page.mouse.move(*point(area, *where, **steps))
    return page.locator(".readout").inner_text()


def row_of(name):
    return (ROWS.index(name) + 0.5) / len(ROWS)


def colours_at(canvas, across, down):
    """The colours in a small square, as hex: one for a value, two for a pattern."""
    script = """(canvas, [x, y]) => [...canvas.getContext("2d")
        .getImageData(x * canvas.width - 4, y * canvas.height - 4, 8, 8).data]"""
    data = bytes(canvas.evaluate(script, [across, down]))
    return {f"#{data[at : at + 3].hex()}" for at in range(0, len(data), 4)}


def theme_colour(page, name):
    return page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")


def all_drawn(page):
    script = """(canvases) => canvases.map((canvas) => new Set(new Uint32Array(
        canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer
    )).size)"""
    colours = page.locator(".plot canvas").evaluate_all(script)
    return len(colours) == page.locator(".plot").count() and min(colours) > 1


def test_a_failed_run_shows_its_layer_and_onset_without_a_click(page, visit):
    visit(run="failed")
    expect(page.locator(".finding h2")).to_have_text(f"NaN or Inf in middle from step {ONSET}")
    expect(page.locator(".row-labels .marked")).to_have_text("middle")
    expect(page.locator(".heatmap")).to_be_in_viewport(ratio=1)
    assert all_drawn(page)
    loss, heatmap = page.locator(".frame").all()
    for area in (loss, heatmap):
        mark = area.locator(".mark").bounding_box()
        assert mark["x"] == pytest.approx(point(heatmap, ONSET - 0.5)[0], abs=3)
    assert "NaN" not in read(page, heatmap, ONSET, row_of("relu"))
    assert "NaN" not in read(page, heatmap, ONSET - 1, row_of("middle"))
    assert read(page, heatmap, ONSET, row_of("middle")) == f"middle\nstep {ONSET}\nNaN or Inf"


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_nan_zero_and_not_recorded_look_different(page, visit, theme):
    page.emulate_media(color_scheme=theme)
    visit(run="failed", stat="zero_share")
    expect(page.locator("html")).to_have_attribute("data-theme", theme)
    canvas = page.locator(".heatmap canvas")

    def look(step, row):
        return colours_at(canvas, (step + 0.5) / STEPS, row_of(row))

    def colours(*names):
        return {theme_colour(page, name) for name in names}

    assert look(5, "first") == colours("zero")
    assert look(PAUSED[2], "first") == colours("panel", "not-recorded")
    assert look(ONSET + 5, "first") == colours("non-finite", "non-finite-stripe")
    assert not look(5, "relu") & colours(
        "zero", "panel", "not-recorded", "non-finite", "non-finite-stripe"
    )
    assert "not recorded" in read(page, page.locator(".heatmap .frame"), PAUSED[2])


def test_from_the_list_to_a_finding_to_its_layer_and_back(page, visit, folder):
    visit()
    expect(page.get_by_role("row", name="broken")).to_contain_text("damaged")
    page.get_by_role("link", name="failed").click()
    page.locator(".finding").get_by_role("link", name="middle").click()
    expect(page.locator("h2.name")).to_have_text("middle")
    settle(page)
    assert all_drawn(page)

    rows = layerscope.open_run(folder / "failed").stats("activation", "middle").set_index("step")
    low, high = rows.loc[30, ["min", "max"]]
    assert f"all: {low:.4g} to {high:.4g}" in read(page, page.get_by_label("Percentiles"), 30)
    shared = page.locator(".curve", has_text="Activation").first.locator("output")
    assert float(shared.inner_text()) == pytest.approx(max(-low, high), rel=1e-3)
    assert "of values" in read(page, page.get_by_label("Histograms"), 30)

    page.go_back()
    expect(page.locator(".finding h2")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("table")).to_be_visible()


def test_dragging_zooms_every_plot_and_survives_a_reload(page, visit, losses):
    visit(run="healthy")
    expect(page.locator(".finding h2")).to_have_text("No faults found")
    heatmap = page.locator(".heatmap .frame")
    page.mouse.move(*point(heatmap, 20))
    page.mouse.down()
    page.mouse.move(*point(heatmap, 29), steps=3)
    with page.expect_request(re.compile("api/heatmap.*first=20&last=29")):
        page.mouse.up()
    page.reload()
    settle(page)
    step, value = read(page, page.get_by_label("Loss."), 27, first=20, last=29).splitlines()
    assert (step, float(value)) == ("step 27", pytest.approx(losses[27], rel=1e-3))
    page.get_by_role("button", name="Reset zoom").click()
    assert state_of(page) == {"run": "healthy"}


def test_the_tensor_viewer_shows_the_stored_values(page, visit, folder, problems):
    visit(run="healthy", view="tensor")
    page.get_by_label("Tensor", exact=True).select_option("middle.weight")
    page.get_by_label("Step", exact=True).fill("1")
    page.get_by_label("Slice").fill("2:6, 8:")
    page.keyboard.press("Enter")
    settle(page)
    expect(page.locator(".tensor h3")).to_have_text("middle.weight at step 20")
    values = layerscope.open_run(folder / "healthy").tensor("middle.weight", step=20)[2:6, 8:]
    for flat in (values.argmin(), values.argmax()):
        row, column = divmod(int(flat), 8)
        text = read(page, page.locator(".probe"), column, (row + 0.5) / 4, last=7)
        assert float(text.splitlines()[0]) == pytest.approx(values[row, column], rel=1e-6)
        assert text.splitlines()[1] == f"at [{2 + row}, {8 + column}]"
        (colour,) = colours_at(page.locator("canvas"), (column + 0.5) / 8, (row + 0.5) / 4)
        red, _, blue = bytes.fromhex(colour[1:])
        assert (red > blue) == (values[row, column] > 0)

    page.get_by_label("Slice").fill("1::3, -2")
    page.keyboard.press("Enter")
    settle(page)
    assert read(page, page.locator(".probe"), 2, last=4).endswith("at [7, 14]")

    refusals = {"two": "not a number", "1, 2, :3": "has 3 parts", "16, :": "16 is outside axis 0"}
    for index, message in refusals.items():
        page.get_by_label("Slice").fill(index)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
        assert "status of 4" in problems.pop()


def test_tags_split_the_curves_and_filter_the_heatmap(page, visit, losses):
    visit(run="healthy")
    page.get_by_label("Split by").select_option("task")
    expect(page.locator(".curve .key")).to_have_text(["task = a", "task = b"])
    text = read(page, page.get_by_label("Loss."), 27)
    assert text == f"step 27\ntask = b: {losses[27]:.4g}"
    # Each task's line stops where the other's begins.
    blue = """(canvas, x) => canvas.getContext("2d").getImageData(x * canvas.width, 0, 1, 999).data
        .some((red, i, data) => i % 4 === 0 && data[i + 2] > red + 100)"""
    canvas = page.locator(".curve canvas")
    assert [canvas.evaluate(blue, (step + 0.5) / STEPS) for step in (22, 27)] == [True, False]
    page.get_by_label("Only").select_option("a")
    settle(page)
    assert "not recorded for task = a" in read(page, page.locator(".heatmap .frame"), 27)
    assert "not recorded" not in read(page, page.locator(".heatmap .frame"), 22)


def test_each_value_is_read_under_its_own_step(page, visit, address):
    def loss_at(step):
        return read(page, page.get_by_label("Loss."), step, last=LONG - 1).splitlines()

    visit(address, run=DENSE, tag="odd")
    for step in (100, 101):
        assert loss_at(step) == [f"step {step}", f"odd = {step % 2}: {figure(step, 1):.4g}"]
    visit(address, run=SPARSE, other=DENSE)
    title, sparse, dense = loss_at(101)
    assert title == "step 101"
    assert sparse.endswith(f"every7: {figure(98, 7):.4g} at step 98")
    assert dense.endswith(f"every1: {figure(101, 1):.4g}")


def test_a_split_reaches_every_value_and_hides_no_step(page, visit, address):
    def epochs(numbers, *rest):
        return [*(f"epoch = {number}" for number in numbers), *rest]

    keys, loss = page.locator(".curve .key"), page.get_by_label("Loss.")
    visit(address, run=DENSE, tag="epoch")
    expect(keys).to_have_text(epochs(range(6), "other steps"))
    assert read(page, loss, 230, last=LONG - 1) == f"step 230\nother steps: {figure(230, 1):.4g}"
    assert read(page, loss, 153, last=LONG - 1) == "step 153\nnot recorded"
    page.get_by_label("Later values").click()
    expect(keys).to_have_text(epochs(range(6, 12), "other steps"))
    expect(page.get_by_label("Later values")).to_be_disabled()
    visit(address, run=DENSE, tag="epoch", first=190, last=239, skip=6)
    expect(keys).to_have_text(epochs(range(9, 12)))


def test_one_of_hundreds_of_values_can_be_typed(page, visit, mixed):
    visit(run="unique", tag="uid")
    expect(page.locator(".toolbar")).to_contain_text(f"Values 1\N{EN DASH}6 of {LONG}")
    page.get_by_label("Only").fill("222")
    page.keyboard.press("Enter")
    expect(page.locator(".curve .key")).to_have_text(["uid = 222"])
    text = read(page, page.get_by_label("Loss."), 222, last=LONG - 1)
    assert text == f"step 222\nuid = 222: {figure(222, 1):.4g}"


def test_a_tag_that_changes_at_random_draws_curves(page, visit, address):
    visit(address, run=DENSE, tag="task", value="a")
    script = """(canvas, shares) => shares.map((x) => canvas.getContext("2d")
        .getImageData(x * canvas.width, 0, 1, 999).data
        .some((red, i, data) => i % 4 === 0 && data[i + 2] > red + 100))"""
    drawn = page.locator(".curve canvas").evaluate(script, [(s + 0.5) / LONG for s in range(LONG)])
    assert all(drawn[10:140])
    assert not any(drawn[step] for step in UNRECORDED)


@pytest.mark.parametrize("width", [1280, 390])
def test_long_names_stay_apart_and_the_page_fits(page, visit, address, width):
    page.set_viewport_size({"width": width, "height": 844})
    visit(address, run=DENSE)
    labels = page.locator(".row-labels a")
    assert len(set(labels.all_inner_texts())) == len(PATHS)
    assert labels.evaluate_all("(all) => all.every((a) => a.scrollWidth <= a.clientWidth)")
    expect(page.locator(".row-labels .marked")).to_have_text(re.compile(r"de.*1…do.*we"))
    expect(page.locator("h1").get_by_text("-every1")).to_be_in_viewport(ratio=0.99)
    for part in (
        *page.get_by_role("navigation").get_by_role("link").all(),
        page.get_by_label("Loss."),
    ):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("main.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    ("ending", "steps", "headline"),
    [
        (("failed", "KeyError"), 5, "Crashed at step 5"),
        (("failed", "KeyError"), 0, "Crashed"),
        (("interrupted", None), 5, "Crashed at step 5"),
        (("interrupted", "SIGTERM"), 5, "Interrupted at step 5"),
        (("stopped", "slowdown"), 5, "Interrupted at step 5"),
    ],
)
def test_a_run_that_was_cut_short_is_not_healthy(page, visit, folder, ending, steps, headline):
    writer = new_writer(path := folder / f"{ending[1]}-{steps}")
    if steps:
        times = table_of("scalars", step=range(steps), source="recorder", name="time", value=1)
        writer.append("scalars", times)
    writer.close(*ending)
    visit(run=path.name)
    expect(page.locator(".finding h2")).to_have_text(headline)
    colour = "(element) => getComputedStyle(element).color"
    assert page.locator(".status").evaluate(colour) != page.locator(".extent").evaluate(colour)
    run, cause = layerscope.open_run(path), ending[1] or "kill"
    assert cause in run._repr_html_()
    assert cause in CliRunner().invoke(app, ["show", str(path)]).stdout
    assert cause in CliRunner().invoke(app, ["diagnose", str(path)]).stdout
    assert re.search("fault found|was interrupted", str(layerscope.diagnose(run)))


def test_a_nan_that_the_loss_made_blames_no_layer(page, visit, folder):
    model, optimizer = make_model()
    with layerscope.watch(model, optimizer, path=(path := folder / "loss"), quiet=True) as rec:
        for step in range(5):
            loss = model(torch.ones(2, 8)).square().mean() * (torch.nan if step == 3 else 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rec.log(loss=loss)
    visit(run="loss")
    expect(page.locator(".finding h2")).to_have_text("NaN or Inf in the loss from step 3")
    expect(page.locator(".marked, .row-mark, .flag")).to_have_count(0)
    shown = CliRunner().invoke(app, ["show", str(path)]).stdout
    assert "First NaN or Inf: step 3, in the loss" in shown
    assert layerscope.list_runs(path)["layer"].isna().all()
    new_writer(folder / "beside the loss").close("finished")  # One run alone gets no list.
    visit()
    expect(
        page.locator("td.verdict", has_text="NaN or Inf in the loss from step 3")
    ).to_be_visible()


def test_a_live_refresh_leaves_the_user_alone_until_a_new_error(page, visit, folder):
    def finding(kind, severity="warning"):
        return {"kind": kind, "severity": severity, "message": "", "evidence": {"seen": 1}}

    def go_on(*new):
        """Train until the page has drawn new steps, and these findings before the others."""
        findings[:0] = new
        for _ in range(10):
            rec.mark(epoch=len(losses))  # A new value changes the toolbar.
            losses.append(train_step(model, optimizer, rec))
        rec.flush()
        last = f"({len(losses) - 2}|{len(losses) - 1})$"
        if page.url != "about:blank":
            expect(page.locator(".extent")).to_have_text(re.compile(last))

    findings, losses = [finding("dead_units"), finding("loss_spike")], []
    page.route("**/api/findings?*", lambda route: route.fulfill(json={"findings": findings}))
    model, optimizer = make_model()
    headline, readout = page.locator(".finding h2"), page.locator(".readout")
    with layerscope.watch(model, optimizer, path=folder / "going", quiet=True) as rec:
        go_on()
        visit(run="going", tag="epoch")
        page.get_by_role("link", name="Loss spike").click()
        expect(headline).to_have_text("Loss spike")
        page.get_by_text("Evidence").click()
        page.get_by_label("first step").press_sequentially("1")
        read(page, page.get_by_label("Loss."), 30)
        go_on(finding("saturated_units"))
        expect(page.get_by_role("link", name="Saturated units")).to_be_visible()
        expect(headline).to_have_text("Loss spike")
        expect(page.locator(".finding dl")).to_be_visible()
        expect(readout).to_be_visible()
        assert "first" not in state_of(page)
        page.keyboard.type("2\n")
        settle(page)
        assert state_of(page)["first"] == "12"

        page.mouse.move(0, 0)
        page.get_by_label("Loss.").press("Home")
        go_on(finding("non_finite", "error"))
        expect(headline).to_have_text("NaN or Inf")
        expect(readout).to_be_visible()
        expect(readout).to_contain_text("step 12")


def test_custom_metrics_are_drawn(page, visit, folder):
    visit(run="healthy", view="metrics")
    name = "positive/grad/first.weight"
    value = layerscope.open_run(folder / "healthy").stats("custom", name, steps=[5])["mean"].item()
    area = page.get_by_label(name)
    area.scroll_into_view_if_needed()
    assert float(read(page, area, 5).splitlines()[1]) == pytest.approx(value, rel=1e-3)


def test_a_second_run_is_overlaid_with_the_first_divergence(page, visit, losses):
    visit(run="failed")
    page.get_by_label("Compare with").select_option("healthy")
    banner = page.locator(".finding.divergence")
    expect(banner).to_contain_text(f"First differs from healthy at step {ONSET} in middle")
    text = read(page, page.get_by_label("Loss."), 50)
    assert text == f"step 50\nfailed: NaN or Inf\nhealthy: {losses[50]:.4g}"


def test_the_keyboard_alone_is_enough(page, visit):
    visit(run="failed")
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.locator(".heatmap .frame:focus").count():
            break
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".readout")).to_contain_text(f"relustep {ONSET - 1}")
    page.keyboard.press("+")
    settle(page)
    assert int(state_of(page)["last"]) - int(state_of(page)["first"]) + 1 == STEPS // 2
    page.keyboard.press("Enter")
    expect(page.locator("h2.name")).to_have_text("relu")
    page.keyboard.type("/hea")
    expect(page.locator("[role=treeitem] .label")).to_have_text(["(model)", "head"])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h2.name")).to_have_text("head")


def test_a_lone_live_run_opens_at_once_and_is_followed(page, tmp_path, problems):
    model, optimizer = make_model()
    rec = layerscope.watch(model, optimizer, path=tmp_path / "live")
    with rec, serving(tmp_path) as address:
        page.goto(address)
        expect(page.locator("main")).to_contain_text("No step has been recorded")
        page.get_by_label("Find a module").fill("hea")
        losses = [train_step(model, optimizer, rec) for _ in range(11)]
        rec.flush()
        expect(page.locator(".extent")).to_have_text(re.compile(r"steps 0.(9|10)$"))
        expect(page.locator(".status")).to_have_text("running")
        losses += [train_step(model, optimizer, rec) for _ in range(9)]
        rec.close()
        expect(page.locator(".status")).to_have_text("finished")
        assert read(page, page.get_by_label("Loss."), 19, last=19) == f"step 19\n{losses[19]:.4g}"
        expect(page.get_by_label("Find a module")).to_be_focused()
        assert not problems
    expect(page.locator("#connection")).to_contain_text("The server does not answer")
    page.close()
    problems.clear()


def test_names_holding_html_and_sql_stay_text(page, visit, folder):
    model, optimizer = make_model(middle=HOSTILE)
    with layerscope.watch(model, optimizer, path=folder / HOSTILE, snapshot_every=5) as rec:
        rec.mark(**{HOSTILE: HOSTILE})
        for step in range(8):
            if step == 6:
                model[2].bias.data.fill_(torch.nan)
            train_step(model, optimizer, rec)
            rec.log(**{HOSTILE: step})
    visit()
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.locator("h1")).to_have_text(HOSTILE)
    expect(page.locator(".finding h2 a")).to_have_text(HOSTILE)
    page.get_by_label("Split by").select_option(HOSTILE)
    for tab in ("Overview", "Layer", "Tensors", "Metrics"):
        page.get_by_role("navigation").get_by_text(tab).click()
        settle(page)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.locator("img, [role=alert]").count() == 0


def test_a_thousand_rows_fit_and_one_bad_cell_shows(page, visit, folder):
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(1000)))
    losses = []
    model[700].register_forward_hook(lambda _, __, x: x / 0 if len(losses) == 2 else None)
    model[701].register_forward_hook(lambda _, __, x: x.nan_to_num(0, 1, -1))
    with layerscope.watch(model, path=folder / "deep"):
        for _ in range(4):
            losses.append(model(torch.ones(2, 4)))
    visit(run="deep", kind="activation")
    expect(page.locator(".heatmap")).to_contain_text("1,001 tensors")
    expect(page.locator(".heatmap")).to_be_in_viewport(ratio=1)
    canvas, bad = page.locator(".heatmap canvas"), theme_colour(page, "non-finite")
    assert bad in colours_at(canvas, 2.5 / 4, 700 / 1001)
    assert bad not in colours_at(canvas, 1.5 / 4, 700 / 1001)
    page.get_by_label("Filter rows").fill("700")
    page.keyboard.press("Enter")
    expect(page.locator(".row-labels a")).to_have_text(["700"])


def test_nonsense_in_the_hash_falls_back_to_defaults(page, visit):
    keys = ("view", "kind", "stat", "scale", "first", "tag", "finding", "theme", "y")
    visit(run="failed", last="9999", **dict.fromkeys(keys, "constructor"))
    expect(page.locator(".row-labels .marked")).to_have_text("middle")
    assert all_drawn(page)


@pytest.mark.parametrize(("run", "message"), [("broken", "run.json"), ("absent", "no run")])
def test_a_run_that_cannot_be_opened_says_why(page, visit, problems, run, message):
    visit(run=run)
    expect(page.get_by_role("alert")).to_contain_text(message)
    assert "status of 4" in problems.pop()
    page.get_by_role("link", name="Back to the start").click()
    expect(page.get_by_role("table")).to_be_visible()
