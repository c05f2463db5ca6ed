"""The manual's example runs, and the manual names every instruction."""

import re
from pathlib import Path

from gemmsmith import lang

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text()


def test_the_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(example, {})
    assert "gemmsmith_row_sums" in capsys.readouterr().out


def test_every_instruction_is_listed():
    modules = {name: getattr(getattr(lang, name), "__module__", "") for name in lang.__all__}
    instructions = [name for name, module in modules.items() if ".instructions." in module]
    assert instructions
    assert [name for name in instructions if f"`{name}`" not in MANUAL] == []
