"""Serves the shop on loopback, beside `tallyhook dev`, and opens it in Chromium."""

import importlib
import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright
from werkzeug.serving import make_server

TOKEN = "the-shops-own-token"


@pytest.fixture(scope="session")
def tallyhook(dev):
    return dev(TALLYHOOK_ADMIN__APP_TOKEN=TOKEN)


@pytest.fixture(scope="session")
def shop(tallyhook):
    printed, _ = tallyhook
    os.environ.update(
        DATABASE_URL=printed["Database"],
        TALLYHOOK_URL=printed["Console"].rstrip("/"),
        TALLYHOOK_APP_TOKEN=TOKEN,
        SECRET_KEY="example",
    )
    app = importlib.import_module("app").app
    app.test_cli_runner().invoke(args=["setup"], catch_exceptions=False)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture
def sign_in(shop):
    """Takes a name, and returns that user's own page."""
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)

        def open_page(name):
            page = browser.new_page()
            page.goto(shop)
            page.get_by_label("Your name").fill(name)
            page.get_by_role("button", name="Sign in").click()
            return page

        yield open_page
