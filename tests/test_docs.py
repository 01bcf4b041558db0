import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import latentgym as lg
from latentgym.cli.app import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "CONTRIBUTING.md"]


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
            if words[0] == "make":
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


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: latentgym\.api\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(lg.__all__)


def test_the_site_has_every_page():
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(ROOT / "docs" / name for name in listed) == sorted((ROOT / "docs").rglob("*.md"))
