import re
import subprocess
import sys

import pytest

from feedline.cli.demo import write_digits
from support.docs import ROOT, runnable

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_code_runs(page):
    write_digits()
    names = {"__name__": "__main__"}
    for block in runnable(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_manuals_own_source_passes_the_contract(tmp_path):
    (tmp_path / "test_arrays.py").write_text("\n".join(runnable(ROOT / "docs/extending.md")))
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "19 passed, 3 skipped" in run.stdout, run.stdout
