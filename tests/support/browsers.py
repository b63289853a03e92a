"""Launch Chromium through Playwright, or the system's Firefox through Marionette."""

import base64
import os
import shutil
from contextlib import contextmanager

import pytest

from tests.support.processes import find_free_port


def find_executable(*names):
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("CI"), f"CI installs {names[0]}"
        pytest.skip(f"{names[0]} is not installed")
    return os.path.realpath(path)


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    path = find_executable("chromium", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def launch_firefox(directory):
    from marionette_driver.marionette import Marionette

    options = {
        "bin": find_executable("firefox-esr", "firefox"),
        "port": find_free_port(),
        "headless": True,
    }
    client = Marionette("127.0.0.1", workspace=str(directory), gecko_log=str(directory), **options)
    client.start_session()
    try:
        yield FirefoxPage(client)
    finally:
        client.quit(in_app=False)
        client.cleanup()


class FirefoxPage:
    """The part of Playwright's `Page` interface that the tests use."""

    def __init__(self, client):
        self._client, self.goto, self.go_back = client, client.navigate, client.go_back

    def evaluate(self, expression):
        return self._client.execute_script(f"return ({expression})", sandbox=None)

    def set_viewport_size(self, size):
        self._client.set_window_rect(**size)

    def click(self, selector):
        self._find_element(selector).click()

    def fill(self, selector, text):
        self._find_element(selector).clear()
        self._find_element(selector).send_keys(text)

    def select_option(self, selector, value):
        self.click(f"{selector} option[value='{value}']")

    def pdf(self, format):
        size = {"A4": {"width": 21.0, "height": 29.7}}[format]
        options = {"page": size, "shrinkToFit": False}
        return base64.b64decode(self._client._send_message("WebDriver:Print", options)["value"])

    def _find_element(self, selector):
        return self._client.find_element("css selector", selector)
