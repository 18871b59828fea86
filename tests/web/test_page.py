"""The page in Chromium, by keyboard. These tests are skipped if `chromium` is not on the path."""

import shutil

import pytest
from helpers import read_csv, write_csv
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def open_page(browser):
    """Open a page, which must log no error and request nothing outside its address."""
    context = browser.new_context()
    problems = []

    def open_url(url):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request))
        page.goto(url)
        expect(page.locator(".face").first).to_be_focused()
        return page

    yield open_url
    context.close()
    assert problems == []


def press_keys(page, *keys, message):
    for key in keys:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text(message)


def enter_name(page, key, name, message):
    page.keyboard.press(key)
    expect(page.locator("#name")).to_be_focused()
    page.keyboard.insert_text(name)
    press_keys(page, "Enter", message=message)


def test_every_edit_works_by_keyboard(client, open_page):
    expected = client.get_assignments()
    page = open_page(client.url)
    enter_name(page, "g", "person 1", "Merged Person 0 into Person 1")
    expect(page.locator(".face")).to_have_count(4)
    enter_name(page, "n", "Ann", "Renamed Person 1 to Ann")
    press_keys(page, "End", "x", message="Excluded 1 face")
    press_keys(page, "Home", "Shift+ArrowRight", "s", message="Moved 2 faces")
    press_keys(page, "Control+z", message="Undid: Moved 2 faces")
    page.keyboard.press("Home")
    enter_name(page, "m", "Person 7", "Moved 1 face from Ann to Person 7")
    expected |= {"0-0": "Person 7", "0-1": "Ann", "1-0": "Ann", "1-1": ""}
    assert client.get_assignments() == expected


def test_markup_in_a_name_stays_text(client, open_page):
    name = '<img src=x onerror="alert(1)"> #/?%'
    page = open_page(client.url)
    enter_name(page, "n", name, name)
    expect(page.locator("#heading")).to_contain_text(name)
    expect(page.locator("#people [aria-current]")).to_contain_text(name)
    expect(page.locator(".face")).to_have_count(2)


def test_face_opens_its_photo_beside_the_ratios(client, open_page):
    page = open_page(client.url)
    expect(page.locator("#relatives p").first).to_contain_text("Scores like this are")
    page.keyboard.press("Enter")
    expect(page.locator("#photo")).to_have_js_property("naturalWidth", 112)
    expect(page.locator("#photo-caption")).to_have_text("0-0.png")


def test_second_tab_shows_the_edits_of_the_first(client, open_page):
    second_page = open_page(client.url)
    enter_name(open_page(client.url), "n", "Ann", "Renamed")
    expect(second_page.locator("#heading")).to_contain_text("Ann")


def test_suggestions_are_accepted_in_bulk(start_review, open_page):
    rows = read_csv("out/people.csv")
    expected = {row["path"].removesuffix(".png"): row["person"] for row in rows}
    rows[1]["person"] = "person-0098"
    rows[15]["person"] = "person-0099"
    write_csv("out/people.csv", rows)
    client = start_review()
    page = open_page(client.url)
    page.keyboard.press("1")
    expect(page.locator(".suggestion")).to_have_count(2)
    press_keys(page, "a", "y", message="Accepted 2 suggestions")
    assert client.get_assignments() == expected
