"""Progress bars."""

import os
import pty
import subprocess
import sys


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    script = """
from mf_scale.runtime.progress import Progress
with Progress(True).stage("work", 4) as advance:
    advance(1)
"""
    subprocess.run(
        [sys.executable, "-c", script],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    shown = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert "25%" in shown
    assert "work: " in shown
