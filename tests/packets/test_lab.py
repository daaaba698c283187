import re
import subprocess
import sys

import pytest

from lab.daemon import fetch
from lab.processes import ROOT


@pytest.mark.needs("ping")
def test_the_lab_shows_a_ping_and_the_status_page_and_leaves_nothing_behind():
    line = [sys.executable, "-m", "lab", "--port", "0", "--duration", "60"]
    with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, text=True) as lab:

        def await_line(pattern):
            return next(filter(None, (re.search(pattern, text) for text in lab.stdout)))

        try:
            port = int(await_line(r"status page: http://127.0.0.1:(\d+)")[1])
            assert "shop-dc" in fetch(port, "/api/flow?name=shop-dc")[1]
            for pattern in ("is cut", "take: shop depot dc", "bytes from"):
                await_line(pattern)
        finally:
            lab.terminate()
            lab.communicate()
    assert lab.returncode == 0
    assert "-depot" not in subprocess.check_output(["ip", "netns"], text=True)
