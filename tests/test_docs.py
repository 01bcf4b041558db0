import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from latentgym.cli.app import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    """A page's snippets run in order, in one directory and one namespace. `.ci/run` itself runs the make targets."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        assert language in ("python", "bash", "text")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in code.splitlines() if language == "bash" else ():
            words = shlex.split(line, comments=True)
            if words in (["make", "demo"], ["make", "test"]):
                continue
            assert words[0] == "latentgym"
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as ended:
                main()
            assert not ended.value.code, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    generator = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert generator["make_page"]() == generator["PATH"].read_text("utf-8"), "run python docs/make_api.py"
