import re

import pytest

from docs import make_reference
from recsys.config.library import Library
from recsys.config.signatures import keys_of, locate
from recsys.data import DataSettings
from recsys.optim import EnsembleRowwiseAdagrad

pytestmark = pytest.mark.quick


def test_the_reference_is_what_the_code_says():
    stored = make_reference.PAGE.read_text(encoding="utf-8")
    assert stored == make_reference.render(), "run `make reference`"


def test_a_sentence_that_leads_into_formulas_keeps_them():
    summary = make_reference.summary(EnsembleRowwiseAdagrad)
    assert "touched or not: `c = 0 if reset(t)" in summary and summary.endswith("step_mode`.")


def test_each_options_section_names_all_its_keys():
    sections = re.findall(r"(?ms)^### (.*?)$(.*?)(?=^###? )", make_reference.render())
    library = Library()
    checked = set()
    for heading, body in sections:
        for group, name in re.findall(r"`(\w+)=(\w+)`", heading):
            target = library.option(group, name, group)["_target_"]
            cls = locate(target, object, group, False)
            shared = (
                keys_of(DataSettings) if issubclass(cls, DataSettings) else {"inputs", "params"}
            )
            missing = [
                key for key in keys_of(cls).keys() - shared if f"`{group}.{key}`" not in body
            ]
            assert not missing, name
            checked.add(name)
    assert {"described", "sasrec", "rowwise_adagrad", "xavier_normal"} <= checked
