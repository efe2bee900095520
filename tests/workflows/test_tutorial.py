"""The tutorial's commands, as they are written but for a smaller dataset and budget."""

import re
import shlex
from pathlib import Path

from monai_convformer.cli import main
from tests.workflows.support import ROOT

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
CUTS = {r"cases=20": "cases=2", r"--folds \d+": "--folds 2", r"--iterations \d+": "--iterations 1"}


def test_the_commands_write_every_file_that_the_text_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL))
    for pattern, cut in CUTS.items():
        commands, count = re.subn(pattern, cut, commands)
        assert count
    for program, *words in map(shlex.split, commands.splitlines()):
        if program == "convformer":
            main(words)
        else:
            assert (program, words[0]) == ("python", "-c")
            exec(words[1], {})

    named = re.findall(r"`(\w+/[\w/.]+)`", TUTORIAL)
    assert "comparison/table.tex" in named
    assert [path for path in named if not Path(path).exists()] == []
    shown, written = (
        re.findall(r"^\| (\S+) \|", text, re.MULTILINE) for text in (TUTORIAL, Path("comparison/table.md").read_text())
    )
    assert shown == written
    assert r"Class & CNN & ConvFormer & Difference & 95\% interval & p" in Path("comparison/table.tex").read_text()


def test_the_pictures_are_there():
    pictures = re.findall(r"\]\((images/.*?)\)", TUTORIAL)
    assert pictures
    assert all((ROOT / "docs" / picture).is_file() for picture in pictures)
