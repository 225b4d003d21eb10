import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def runnable(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8"))
