"""Prefect's run form, as a person fills it in."""

import re

from playwright.sync_api import expect


def open_form(page, served, recipe):
    page.goto(f"{served['prefect_url']}/deployments/deployment/{served['deployments']['run']}/run")
    # The list starts at the first recipe of a file of schedules, if one was given.
    page.get_by_role("button", name=re.compile("quickstart|smoke")).press("ArrowDown")
    page.get_by_role("option", name=recipe, exact=True).click()


def submit(page):
    page.wait_for_timeout(1000)  # what is typed takes a few timers to reach the top of the form
    page.get_by_role("button", name="Submit").click()


def field(page, key):
    """The form's field for a dotted key, with the sections on the way to it unfolded."""
    found = page
    for name in ["changes", *key.split(".")]:
        if found is not page and "any-of" in found.get_attribute("class"):
            found.get_by_role("button", name="Change").first.click()
        label = found.locator(".schema-form-property__label", has_text=re.compile(rf"^{name} \(")).first
        found = label.locator("xpath=ancestor::div[contains(@class, 'p-label ')][1]")
    return found


def type_into(page, key, text):
    """Key by key: a box that drops a character shows that only so."""
    box = field(page, key).locator("input, textarea")
    box.fill("")
    # Prefect writes each value back into its box after a few timers, over any key that came meanwhile.
    for character in str(text):
        page.wait_for_timeout(400)
        box.press_sequentially(character)
    expect(box).to_have_value(str(text))
