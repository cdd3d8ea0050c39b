"""The table in docs/mathematics.md has every statement, and all that it names exists."""

import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import leverage as lv
from leverage.analysis.gap import Gap
from leverage.models.logistic import Logistic
from leverage.models.losses import Softmax

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "mathematics.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (\d+) \|(.*)\|(.*)\|(.*)\|$", PAGE, re.MULTILINE)
NAMES = SimpleNamespace(lv=lv, Gap=Gap, Logistic=Logistic, Softmax=Softmax)


def test_every_statement_is_made_once_and_has_one_row():
    numbers = [str(number) for number in range(1, 30)]
    assert re.findall(r"^\*\*(\d+)\. ", PAGE, re.MULTILINE) == numbers
    assert [row[0] for row in ROWS] == numbers


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_all_that_a_row_names_exists(row):
    number, functions, proofs, properties = row
    attrgetter(*re.findall(r"`(.+?)`", functions))(NAMES)
    assert "](../proofs/" in proofs
    for link in re.findall(r"\]\((.+?)\)", proofs + properties):
        assert f"def test_statement_{number}_" in (DOCS / link).read_text(encoding="utf-8"), link
