"""Run the examples, which assert their own results, and the notebooks, which must plot."""

import gzip
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from examples import treebank

ROOT = Path(__file__).parents[2]
SAMPLE = treebank.SAMPLE.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_runs_successfully(path, monkeypatch, capfd):
    command = [str(path), *["--quick"] * ('"--quick"' in path.read_text(encoding="utf-8"))]
    if path.stem == "two_processes":
        subprocess.run([sys.executable, *command], check=True)
    else:
        monkeypatch.setattr(sys, "argv", command)
        monkeypatch.syspath_prepend(path.parent)
        runpy.run_path(str(path), run_name="__main__")
    assert capfd.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path):
    cells = nbclient.execute(nbformat.read(path, 4)).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("ConvergenceWarning" in output.get("text", "") for output in outputs)


VALID_ENCODINGS = {
    "windows": SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank_lines": ("\n\n" + SAMPLE.replace("\n\n", "\n\n \n\n")).encode(),
    "no_trailing_newline": SAMPLE.strip().encode(),
    "multiword": SAMPLE.replace("2\triver", "2-3\triverruns" + "\t_" * 8 + "\n2\triver").encode(),
    "zipped.gz": gzip.compress(SAMPLE.encode()),
}
MALFORMED_FILES = {
    "not UTF-8": SAMPLE.encode("utf-16"),
    "contains no sentences": b"# text = none\n",
    "word 2 of sentence 1 ('river') has 9": SAMPLE.replace("river\t_", "river").encode(),
    "('mill') has no tag": SAMPLE.replace("mill\t_\tNOUN", "mill\t_\t_").encode(),
    "has the ID 1. A word line or a blank line may be missing": SAMPLE.replace(
        "\n\n", "\n"
    ).encode(),
    "must contain either tabs": SAMPLE.replace("\t", ",").encode(),
}


@pytest.mark.parametrize("name", VALID_ENCODINGS)
def test_read_sentences_accepts_equivalent_encodings(name, tmp_path):
    (tmp_path / name).write_bytes(VALID_ENCODINGS[name])
    sentences = treebank.read_sentences(tmp_path / name)
    assert sentences == treebank.read_sentences(treebank.SAMPLE)
    assert (len(sentences), sentences[0][1]) == (25, ("river", "NOUN"))


@pytest.mark.parametrize("message", MALFORMED_FILES)
def test_read_sentences_reports_malformed_file(message, tmp_path):
    (tmp_path / "malformed").write_bytes(MALFORMED_FILES[message])
    with pytest.raises(SystemExit, match=re.escape(message)):
        treebank.read_sentences(tmp_path / "malformed")
