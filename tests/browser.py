"""Pages as Chromium draws them."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest

_QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


def browse(path, *flags):
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # it has none for root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = [program, *_QUIET, *sandbox, f"--user-data-dir={profile}", *flags]
        return subprocess.run(
            [*words, path.resolve().as_uri()], capture_output=True, check=True, timeout=90
        ).stdout.decode()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
