"""The README's example runs as it says."""

import re
import subprocess
import sys
from pathlib import Path


def test_example_runs_under_torchrun(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)
    (tmp_path / "example.py").write_text(code)
    launch = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [sys.executable, "-m", *launch, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("shape=(4, 7, 16)") == 2
    assert len(set(re.findall(r"0\.\d{6,}", done.stdout))) == 1
