"""Chromium, kept to the pages of our own servers."""

import contextlib
import re
import shutil

from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
# For these, Prefect's server would fetch a catalogue from the internet.
CATALOGUES = re.compile(r"/api/collections/")
SHORTEN_TEXTS = """(pairs) => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode())
        for (const [long, short] of pairs)
            texts.currentNode.nodeValue = texts.currentNode.nodeValue.replaceAll(long, short);
}"""


@contextlib.contextmanager
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = browser.new_context(viewport={"width": 1280, "height": 860})
        context.set_default_timeout(60_000)
        context.route(CATALOGUES, lambda route: route.abort())
        try:
            yield context.new_page()
        finally:
            browser.close()


def screenshot(page, file, short_names):
    """A small PNG for the manual. `short_names` gives the texts that stand in for temporary paths."""
    from PIL import Image

    page.evaluate(SHORTEN_TEXTS, list(short_names.items()))
    page.screenshot(path=file)
    Image.open(file).convert("RGB").quantize(128).save(file, optimize=True)
