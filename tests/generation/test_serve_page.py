"""The server's page, in a real browser."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import TINY_OPTIONS, make_toy_pairs, write_pairs
from support.server import make_spy, run_server, wait_until

import s2s_cli

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER_PATH is None, reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH)


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a Content-Security-Policy violation, or an external request."""
    page, violations = browser.new_page(), []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("console", lambda message: "Content Security" in message.text and violations.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or violations.append(request.url))
    yield page
    page.close()
    assert not violations


@pytest.fixture(scope="module")
def generator(toy_model):
    return s2s_cli.load(toy_model, threads=1)


def test_page_shows_output_alternatives_and_attention(page, generator):
    (result,) = generator.search(["fade"], nbest=5, attention=True)
    with run_server(generator) as client:
        assert "default-src 'none'" in page.goto(client.url).headers["content-security-policy"]
        page.get_by_label("Input").press_sequentially("fade")
        expect(page.locator(".output")).to_have_text(result.text)
    expect(page.locator(".confidence")).to_have_text(f"Confidence {result.confidence:.0%}")
    expect(page.locator(".alternative [dir]")).to_have_text([output.text for output in result.outputs])
    expect(page.locator("thead span")).to_have_text(result.source_tokens)
    for index in (0, 2):
        page.locator(".alternative").nth(index).click()
        output = result.outputs[index]
        expect(page.locator("tbody th")).to_have_text([token.strip("▁ ") or "␣" for token in output.tokens])
        cell_styles = page.locator("td").evaluate_all("cells => cells.map(cell => cell.getAttribute('style'))")
        displayed_weights = [float(re.search(r"([\d.]+)%", style)[1]) / 100 for style in cell_styles]
        assert displayed_weights == pytest.approx([weight for row in output.attention for weight in row], abs=0.01)

    page.get_by_label("Input").fill("ab")
    expect(page.get_by_role("status")).to_have_class("failed")


def test_page_escapes_markup(page, generator):
    markup = "<img src=x onerror=alert(1)><i>&amp;"
    with run_server(generator, lexicon=write_pairs("lexicon.tsv", [("ab", markup), ("ab", "<i>b")])) as client:
        page.goto(client.url)
        page.get_by_label("Input").fill(f"ab\n\n{markup}")
        expect(page.locator(".source")).to_have_text(["ab", markup])
    expect(page.locator(".output").first).to_have_text(markup)
    expect(page.locator("h1")).to_contain_text("<b>model")
    assert page.locator("img, i, b").count() == 0


def test_page_sends_requests_during_ime_composition(page, generator):
    spy = make_spy(generator)
    with run_server(spy) as client:
        page.goto(client.url)
        page.get_by_label("Input").focus()
        cdp_session = page.context.new_cdp_session(page)
        for compositions, line in (("ㅎ하한", "한"), ("ㄱ그글", "한글")):
            for composition in compositions:
                cdp_session.send(
                    "Input.imeSetComposition", {"text": composition, "selectionStart": 1, "selectionEnd": 1}
                )
            page.wait_for_event("requestfinished", lambda request: request.post_data_json is not None)
            wait_until(lambda: [line] in spy.batches)
            cdp_session.send("Input.insertText", {"text": compositions[-1]})
        expect(page.get_by_label("Input")).to_have_value("한글")


def test_page_discards_stale_response_and_shows_errors(page, generator):
    spy = make_spy(generator)
    with run_server(spy, max_characters=50, max_work=1000) as client:
        page.goto(client.url)
        page.get_by_label("Input").fill("block")
        wait_until(lambda: spy.batches)
        with page.expect_event("requestfailed"):
            page.get_by_label("Input").fill("ab")
        spy.gate.release()
        expect(page.locator(".output")).to_have_text("A B")
        page.get_by_label("Input").fill("abcdef" * 3)
        expect(page.locator(".map")).to_contain_text("too long for a map")
        page.get_by_label("Input").fill("a" * 51)
        expect(page.get_by_role("status")).to_contain_text(re.compile("51.*--max-characters 50"))
        assert page.locator(".output").count() == 0


def test_page_has_tags_field_for_model_with_features(page):
    rows = [
        f"{word}\t{word}{suffix}\t{tags}\n"
        for word, _ in make_toy_pairs(60)
        for suffix, tags in (("", "N;SG"), ("s", "N;PL"))
    ]
    Path("nouns.tsv").write_text("".join(rows))
    data = s2s_cli.preprocess("nouns.tsv").path
    model = s2s_cli.train(data, arch="peeky-gru", **TINY_OPTIONS | {"steps": 5, "validations": 1, "threads": 1}).path
    spy = make_spy(s2s_cli.load(model, threads=1))
    with run_server(spy, greedy=True) as client:
        page.goto(client.url)
        page.get_by_label("Input").fill("bed")
        expect(page.get_by_role("status")).to_have_text("Now give its tags.")
        page.get_by_label("Tags").fill("N")
        page.get_by_role("button", name="PL", exact=True).click()
        expect(page.get_by_label("Tags")).to_have_value("N;PL")
        wait_until(lambda: ["bed\tN;PL"] in spy.batches)
        expect(page.locator(".output")).to_have_text(spy.search(["bed\tN;PL"], greedy=True)[0].text)
    assert page.locator(".map, .alternative").count() == 0


def test_page_continues_language_model_prompt(page, language_model):
    with run_server(s2s_cli.load(language_model, threads=1), sample=True, top_k=1) as client:
        page.goto(client.url)
        page.get_by_label("Prompt").fill("tue costs")
        expect(page.locator(".output")).to_have_text("tue costs $ N <unk> today")
        expect(page.locator(".prompt")).to_have_text("tue costs")
        expect(page.get_by_label("Tags")).to_be_hidden()
        with page.expect_request("**/generate") as request_info:
            page.get_by_role("button", name="Sample again").click()
        assert "seed" in request_info.value.post_data_json
