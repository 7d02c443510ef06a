"""The examples of docs/text.md, and samples/agent."""

import ast
import re
import signal
import subprocess
import sys
from pathlib import Path

from everkernel.text import Options

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/text.md").read_text()


def test_examples_run_with_the_real_model(real_checkpoint, capsys):
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    names = {}
    exec(program.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(real_checkpoint)), names)
    names["engine"].close()
    output = capsys.readouterr().out
    assert output.startswith("The capital of France is Paris.")
    assert names["call"].arguments == {"city": "Oslo"}
    assert re.search(r'"age":\s*36.*\n(Yes|No)\n\d\+\d\n\Z', output, re.DOTALL)


def test_page_describes_each_option():
    table = PAGE.split("| Option |")[1].split("\n\n")[0]
    described = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert described == set(Options.__annotations__)


def test_agent_remembers_only_what_it_has_spoken(engines, default_ctrl_c):
    folder = engines.folder("qwen")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 100}')
    program = [sys.executable, ROOT / "samples/agent/agent.py", folder]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as agent:
        try:
            agent.stdout.readline()
            agent.stdin.write(b"Is it raining in Rome?\n")
            first = agent.stdout.read(1)
            agent.send_signal(signal.SIGINT)
            spoken, remembered = (first + agent.communicate(timeout=60)[0]).decode().split("\n[remembered: ")
        finally:
            agent.kill()
    assert agent.returncode == 0
    [message] = ast.literal_eval(remembered.removesuffix("]\n"))
    # Ctrl-C may come between a letter and its being counted.
    assert message["content"] in (spoken, spoken[:-1])
