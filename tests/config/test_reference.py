from docs import make_reference


def test_the_reference_is_what_the_code_says():
    stored = make_reference.PAGE.read_text(encoding="utf-8")
    assert stored == make_reference.render(), "run `make reference`"
