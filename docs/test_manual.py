"""Run the examples, and the code in the README and the manual: `pytest docs`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if CODE.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("path", PAGES + sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_it_runs(path, tmp_path):
    text, script = path.read_text(encoding="utf-8"), tmp_path / "script.py"
    script.write_text("\n".join(CODE.findall(text)) if path in PAGES else text, encoding="utf-8")
    result = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
