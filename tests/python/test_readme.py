"""The README's examples in Python."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEXT, TASK = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)


def test_the_text_example_is_the_manuals_which_is_run():
    assert f"```python\n{TEXT}```" in (ROOT / "docs/text.md").read_text()


def test_the_task_example_prints_what_its_comment_says():
    # Without a GPU, this compiles the device source too.
    checked = TASK.replace("ek.Runtime()", "ek.Runtime(check_architecture=90)")
    assert checked != TASK
    result = subprocess.run([sys.executable, "-c", checked], capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout == TASK.rpartition("# ")[2]
