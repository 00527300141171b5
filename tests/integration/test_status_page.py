"""The status page, in headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from coordinator.monitoring.reporter import StatusReporter
from tests.support.brokers import find_executable
from tests.support.status_factories import make_client_status, make_round_record, make_run_status

UNTRUSTED_TEXT = "<img src=x onerror=\"document.title='injected'\"></td>"


expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = find_executable("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        # A request that is in flight when the coordinator exits fails with one of several network errors.
        page.on("console", lambda message: "net::ERR_" in message.text or errors.append(message.text))
        yield page
    assert errors == []


def locate_column(page, name):
    return page.locator(f'td[data-column="{name}"]')


def test_page_updates_from_run_start_to_coordinator_exit(page, tmp_path):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.publish_status(make_run_status(rounds_done=0))
        page.goto(reporter.url)
        expect(page.locator("#count")).to_have_text("No device has connected.")
        expect(page.locator("#loss")).to_contain_text("no round has finished yet")

        for round_number, accuracy in enumerate((40, 60, 70), 1):
            reporter.record_round(
                make_round_record(
                    round_number, a={"accuracy": accuracy, "loss": 1 / round_number}, b={"accuracy": accuracy + 10}
                )
            )
        reporter.publish_status(make_run_status(make_client_status("a"), rounds_done=3))
        expect(page.locator(".values")).to_have_text(["75%", "0.333", "20 Bup40 Bdown"])
        expect(page.locator("#progress")).to_have_text("round 4 of 30, about 10 min left")
        expected_cells = ["a", "training 40%", "raspberry-pi-4", "61 °C", "1,200", "91.2%", "1.5 MB", "42 kB", ""]
        expect(page.locator("td")).to_have_text(expected_cells)
        points = page.locator("#metric polyline").get_attribute("points").split()
        first_y, second_y, third_y = (float(point.split(",")[1]) for point in points)
        assert first_y - second_y == pytest.approx(2 * (second_y - third_y)) and first_y > third_y
        page.locator("#metric svg").hover(position={"x": 55, "y": 50})
        expect(page.locator("#metric .values")).to_have_text("45%")
    expect(page.locator("#error")).to_contain_text("is not responding")
    expect(locate_column(page, "device")).to_have_text(["a"])
    assert request_urls and all(url.startswith(reporter.url) for url in request_urls)


def test_page_shows_broker_error_but_no_error_when_run_is_complete(page, tmp_path):
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.publish_status(
            make_run_status(make_client_status("a"), broker_error="the broker closed the connection")
        )
        page.goto(reporter.url)
        expect(page.locator("#error")).to_contain_text("the broker closed the connection")
        expect(page.locator("#progress")).to_have_text("round 3 of 30")
        reporter.publish_status(make_run_status(make_client_status("a", state="done"), rounds_done=30))
        expect(page.locator("#pending")).to_have_text("1 of 1 devices have saved the final model")
    for _ in range(2):  # the second request proves that the page handled the first failure
        page.wait_for_event("requestfailed")
    expect(page.locator("#error")).to_be_empty()


def test_page_shows_error_when_coordinator_exits_before_clients_finish(page, tmp_path):
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.publish_status(
            make_run_status(
                make_client_status("a", state="done"), make_client_status("b", state="syncing"), rounds_done=30
            )
        )
        page.goto(reporter.url)
        expect(page.locator("#pending")).to_have_text("1 of 2 devices have saved the final model")
    expect(page.locator("#error")).to_contain_text("is not responding")


def test_page_filters_searches_and_sorts_thousand_clients(page, tmp_path):
    clients = [make_client_status(f"pi-{index}", state="answered", sample_count=index + 1) for index in range(998)]
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.publish_status(
            make_run_status(
                *clients,
                make_client_status("slow", sample_count=500),
                make_client_status("z", state="failed", sample_count=500),
            )
        )
        page.goto(reporter.url)
        expect(page.locator("#count")).to_have_text("50 of 1,000")
        assert locate_column(page, "device").all_inner_texts()[:4] == ["z", "pi-0", "pi-1", "pi-2"]
        page.get_by_role("button", name="Show more").click()
        expect(locate_column(page, "device")).to_have_count(100)
        page.get_by_role("button", name="samples").click(click_count=2)
        expect(locate_column(page, "device").first).to_have_text("pi-997")
        page.get_by_role("button", name="1 pending").click()
        expect(locate_column(page, "device")).to_have_text(["slow"])
        page.get_by_role("button", name="1,000 devices").click()
        page.get_by_role("searchbox").fill("PI-765")
        expect(locate_column(page, "device")).to_have_text(["pi-765"])


def test_page_escapes_client_text_and_fits_all_viewports(page, tmp_path):
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.record_round(make_round_record(1, a={UNTRUSTED_TEXT: 1}))
        reporter.publish_status(
            make_run_status(
                make_client_status("w" * 64, board=UNTRUSTED_TEXT, last_error=UNTRUSTED_TEXT * 3, metrics={"m" * 32: 1})
            )
        )
        page.goto(reporter.url)
        expect(locate_column(page, "board")).to_have_text([UNTRUSTED_TEXT])
        expect(page.locator("#metric h2")).to_have_text(UNTRUSTED_TEXT)
        assert page.locator("img").count() == 0
        for width in (320, 390, 768, 990, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("html").evaluate("html => html.scrollWidth") <= width
