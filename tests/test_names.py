import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "recsys"


def test_a_class_name_means_one_thing_in_the_whole_package():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert "Trainer" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
