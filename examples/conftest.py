"""Runs `tallyhook dev` for the examples' tests."""

import contextlib
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

PROGRAM = os.environ.get("TALLYHOOK_BIN", Path(__file__).parents[1] / "target/debug/tallyhook")


@pytest.fixture(scope="session")
def dev():
    """Takes settings, and returns what `dev` printed, and a function that runs another command."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            # Under root, Postgres runs as another user.
            os.chmod(folder, 0o755)
            settings.update(
                PATH=os.environ["PATH"],
                HOME=os.environ["HOME"],
                TALLYHOOK_DATA_DIR=folder,
                TALLYHOOK_ADMIN__LISTEN="127.0.0.1:0",
            )
            own = settings | {"TALLYHOOK_SERVER__LISTEN": "127.0.0.1:0"}
            server = subprocess.Popen([PROGRAM, "dev"], env=own, stdout=subprocess.PIPE, text=True)
            stack.enter_context(server)
            stack.callback(server.terminate)
            greeting = "".join(itertools.takewhile(lambda line: "From" not in line, server.stdout))

            def run(*arguments, input=None):
                command = [PROGRAM, *arguments]
                subprocess.run(command, env=settings, input=input, text=True, check=True)

            return dict(re.findall(r"^  (\w+) +(\S+)", greeting, re.MULTILINE)), run

        yield start
