"""The list of runs in a real browser, on a folder with every kind of run."""

import pytest

from tests.dashboard.serving import serve
from tests.store.sweep import MARKUP, build_sweep, record

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::layerscope.LayerscopeWarning")]
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    live = build_sweep(root)
    with serve(root) as client:
        yield client.url
    live.close()


def expect_text(locator, text):
    expect(locator).to_contain_text(text)


def expect_names(page, names):
    expect(page.locator("td.run")).to_have_text(names)


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def test_the_list_tells_what_is_broken_and_sorts_and_filters(page, url):
    page.goto(url)
    expect(page.locator("h2")).to_have_text("10 runs, 7 with a finding")
    expect_text(row(page, "deep/er/nan"), "NaN or Inf")
    expect_text(row(page, "killed"), "killed or crashed")
    expect_text(row(page, "cut"), "Unreadable")
    expect_text(row(page, "lr-10"), MARKUP)
    expect_text(row(page, "lr-10"), str(2**63 + 1))
    assert set(page.locator("td.run").all_inner_texts()[-3:]) == {"live", "lr-2", "lr-10"}
    assert "batch_size" not in page.locator("thead").inner_text()

    page.get_by_label("Filter the runs").fill("lr > 0.001")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="lr", exact=True).click()
    expect_names(page, ["lr-2", "lr-10", "deep/er/nan"])
    page.locator("th[aria-sort] a").click()
    expect_names(page, ["deep/er/nan", "lr-10", "lr-2"])
    page.get_by_label("Show").select_option("broken")
    expect_names(page, ["deep/er/nan"])
    page.get_by_label("Settings").select_option("all")
    expect_text(page.locator("thead"), "batch_size")


def test_a_comparison_begins_with_the_settings(page, url):
    page.goto(f"{url}#run=lr-2&other=lr-10")
    first = page.locator("main > :first-child")
    expect_text(first.get_by_role("row").nth(1), "lr0.0020.01")
    assert "batch_size" not in first.inner_text()


def test_runs_appear_in_a_new_folder_and_any_number_are_drawn(page, tmp_path):
    with serve(tmp_path / "later") as client:
        page.goto(client.url)
        expect_text(page.locator("main"), "No runs in")
        for number in range(14):
            logged = {"train/loss" if number else "loss": dict.fromkeys(range(12), number + 0.5)}
            record(tmp_path / f"made/{number}", logged, {"width": 10 * number})
        (tmp_path / "made").rename(tmp_path / "later")
        page.get_by_label("Draw all these runs").check()
        keys = page.get_by_role("group", name="Legend").get_by_role("link")
        expect(keys).to_have_count(14)
        expect(page.locator("h2")).to_have_text("14 runs")
        looks = keys.locator("i").evaluate_all("all => all.map((each) => each.style.cssText)")
        assert len(set(looks)) == 14
        page.locator(".frame").hover()
        expect(keys.filter(has_text="width 130").locator("output")).to_have_text("13.5")
