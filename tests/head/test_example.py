"""The example runs in a process of its own, because it limits that process's memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit needs Linux")
def test_the_head_trains_where_the_plain_code_runs_out_of_memory(tmp_path):
    command = [sys.executable, ROOT / "examples" / "wide_head.py", "--steps", "16", "--out", tmp_path / "picture.png"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "plain code: can't allocate memory" in result.stdout
    first, last = map(float, re.findall(r"from ([\d.]+) to ([\d.]+)", result.stdout)[0])
    assert last < first / 2
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
