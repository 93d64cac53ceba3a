"""Where an error names a key as the way out, following it works.

A case is a command that is refused, and each way out that its message offers. A way is words:

    key          the message spells out `key=value`, which is taken from its text
    key=value    the message names only the key, so the value is ours
    it           the message says "set it to VALUE" or "leave it out" of the key that it blames
    -key         the message says to leave that key out

Commands that must come first stand before a `;`. The advice is for the last one, or for the one
that begins with `*`.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recsys.cli import main

ROWS = np.arange(60)
LOG = pd.DataFrame({"y": ROWS % 2, "user": [f"u{n % 7}" for n in ROWS]})
LOG = LOG.assign(item=[f"i{n * n % 23}" for n in ROWS], x=ROWS % 11 / 4, t=1_700_000_000 + ROWS)


def cycle(*cells):
    return [cells[n % len(cells)] for n in ROWS]


def csv(**columns):
    return LOG.assign(**columns).to_csv(index=False)


FILES = {
    "log.csv": csv(),
    "words.csv": csv(y=cycle("click", "skip")),
    "stars.csv": csv(y=cycle(1, 2, 5)),
    "signs.csv": csv(y=cycle(-1, 0, 1)),
    "codes.csv": csv() + "1,u1,i1,A7,1700000000\n",
    "commas.csv": csv(x=cycle("1,234", "2,500", "7,125")),
    "infinite.csv": csv(x=cycle("1.5", "2", "inf")),
    "odd-times.csv": csv(t=cycle("13.01.24", "14.02.24", "15.03.24")).replace(".", "~"),
    "days.csv": csv(t=cycle("01/02/2024", "03/04/2024", "05/06/2024")),
    "ragged.csv": csv() + "1,u1,i1,1,1700000000,more,cells\n",
    "no-header.csv": LOG.to_csv(index=False, header=False),
    "unlabelled.csv": LOG.drop(columns="y").to_csv(index=False),
    "ratings.csv": "user_id,movie,time\n" + "".join(f"{n % 7},{n % 23},{n}\n" for n in ROWS),
    "one-value.csv": LOG[["y"]].assign(c="a").to_csv(index=False),
    "no-vector.csv": csv(v=""),
    "alike.csv": csv(**{"a b": cycle("p", "q", "r"), "a_b": cycle("r", "s")}),
    "linear.csv": csv(user_linear=cycle("p", "q", "r")),
    "two-labels.csv": csv(z=cycle(0, 0, 1)),
    "keys.jsonl": "".join(
        f'{{"y": {n % 2}, "c": "c{n % 3}", "a.b": 1, "a": {{"b": 2}}}}\n' for n in ROWS
    ),
    "fields.txt": "".join(f"{n % 2} 0:{n % 3}:1 1:{n % 5}:1\n" for n in ROWS),
    "items.csv": "".join(f"i{n},{n}\n" for n in range(23)),
    "latin.csv": csv(user=cycle("é", "u")),
}
"""All are saved as UTF-8."""

PREPARE, PLAN = "prepare data=file data.path=", "plan data=file data.path="
TRAIN = "train device=cpu backend=portable trainer.max_steps=1 run_dir=run data=file data.path="
Y, ROLES = "data.label=y", "data.user=user data.item=item"
STREAM = f"{PLAN}log.csv {Y} data.stream=true"
SIZES = "plan data=described data.tables.user.rows=1000"
LARGE = "plan data=described data.tables.user.rows=4000000 cluster.host_gb=0.25"
TWO_LABELS = "two-labels.csv data.labels.y.kind=binary data.labels.z.kind=binary"
METRIC = "metrics.map._target_=torchmetrics.retrieval.RetrievalMAP"
VECTORS = "{_name_:pretrained,path:vectors.parquet,id_column:id}"
RANKER = f"{TRAIN}log.csv {Y} {ROLES}"
CASES = [
    (f"{PREPARE}words.csv {Y}", "data.label_positive=click"),
    (f"{PREPARE}stars.csv {Y}", "data.label_at_least=2", "data.label_kind"),
    (f"{PREPARE}signs.csv {Y}", "data.label_at_least=1"),
    (f"{PREPARE}codes.csv {Y}", "data.ids=[x]", "data.skip_malformed"),
    (f"{PREPARE}commas.csv {Y} data.numbers=[x]", "data.decimal=comma", "data.decimal=point"),
    (f"{PREPARE}infinite.csv {Y} data.numbers=[x]", "data.missing=[inf]"),
    (f"{PREPARE}odd-times.csv {Y} data.time=t", "data.time_format='%d~%m~%y'"),
    (f"{PREPARE}days.csv {Y} data.time=t", "data.time_format=%d/%m/%Y"),
    (f"{PREPARE}ragged.csv {Y}", "data.skip_malformed"),
    (f"{PREPARE}no-header.csv {Y}", "data.columns=[y,user,item,x,t]"),
    (f"{PREPARE}unlabelled.csv", ROLES),
    (f"{PREPARE}one-value.csv {Y}", "data.ids=[c]"),
    (f"{PREPARE}no-vector.csv {Y} data.features.v.kind=vector", "data.features.v.width=3"),
    (f"{PREPARE}alike.csv {Y}", "data.features"),
    (f"{PREPARE}keys.jsonl {Y}", "data.ignore=[a.b]"),
    (f"{PREPARE}fields.txt data.label=column1", "data.delimiter=' '"),
    (f"{PREPARE}latin.csv {Y} data.encoding=ascii", "data.encoding=utf-8"),
    (
        f"{PREPARE}log.csv {Y} data.joins=[{{path:items.csv,key:item,columns:[item,x]}}]",
        "data.joins.0.columns=[item,x2]",
    ),
    (f"{PREPARE}log.csv {Y} data.features.h.kind=history", ROLES),
    (f"{PREPARE}log.csv data.sequence=h", f"{ROLES} data.time=t"),
    (f"{PREPARE}log.parquet {Y} data.format=sequences", "-data.format"),
    (
        f"{PREPARE}ratings.csv data.format=sequences",
        "-data.format data.user=user_id data.item=movie data.time=time",
    ),
    (f"prepare data.path=log.csv {Y}", "data"),
    (f"{PLAN}log.csv {Y} data.shuffle_rows=9", "data.stream"),
    (f"{PLAN}log.csv {Y} export.full_every=9", "export.every=5"),
    (f"{PLAN}unlabelled.csv {ROLES}", "data.negatives", "model"),
    (f"{PLAN}log.csv {Y} model=two_tower", ROLES),
    (f"{PLAN}log.csv {Y} {ROLES} model=din", "model", "data.features.h.kind=history"),
    (f"{PLAN}{TWO_LABELS} model=fm", "model"),
    (f"{PLAN}linear.csv {Y} model=fm", "data.ignore=[user_linear]"),
    (f"{PLAN}log.csv {Y} init=uniform init.min=5", "init.max=6"),
    (f"{PLAN}log.csv {Y} tables.item.init={VECTORS}", "tables.item.dim"),
    (f"{STREAM} trainer.epochs=2", "it"),
    (f"{STREAM} prepare.workers=2", "it"),
    (f"{STREAM} data.valid_fraction=0.1", "it"),
    (f"{STREAM} {METRIC}", "data.test_path=two-labels.csv"),
    (f"{STREAM} schedule=cosine", "schedule.decay_steps=9", "trainer.max_steps=9"),
    (f"{SIZES} device=cuda", "cluster.device_gb"),
    (f"{SIZES} device=cpu cluster.device_gb=8", "it cluster.host_gb=8"),
    (f"{SIZES} device=cpu backend=fbgemm optimizer=ftrl", "backend"),
    (f"{SIZES} cluster.host_gb=0.1 model.hidden=[9000,9000]", "model.hidden=[900,900]"),
    (f"{SIZES} cluster.device_gb=8 placement=managed_momentum optimizer=ftrl", "placement"),
    (f"{SIZES} cluster.host_gb=1 trainer.batch_size=1000000", "trainer.micro_batches=8"),
    (LARGE, "placement"),
    (f"{LARGE} cluster.world_size=2 cluster.ranks_per_node=1 sharding=table_wise", "sharding"),
    (f"{TRAIN}log.csv {Y} cluster.world_size=2", "it"),
    (f"{TRAIN}log.csv {Y} model.norm=batch trainer.micro_batches=2", "it", "model.norm"),
    (f"{TRAIN}log.csv {ROLES} model=two_tower trainer.micro_batches=2", "it"),
    (f"{TRAIN}log.csv {Y} data.valid_fraction=0 schedule=plateau", "data.valid_fraction=0.2"),
    (f"{TRAIN}log.csv {Y} placement=disk placement.directory=log.csv/x", "placement.directory=x"),
    (f"{TRAIN}log.csv {Y} {METRIC}", "data.group=user"),
    (f"{RANKER} trainer.max_steps=3 trainer.epochs=3 optimizer.lr=1e30", "optimizer.lr=0.1"),
    (
        f"{RANKER} ; {RANKER} optimizer.lr=0.5 trainer.allow_lr_change=true",
        "trainer.max_steps=2 trainer.epochs=2",
    ),
    (f"{RANKER} ; {RANKER} seed=1", "run_dir=new init_from"),
    (f"*{RANKER} ; recommend run --output best.csv", "model"),
]


def words_of(line):
    """A later setting replaces an earlier one of the same key."""
    words = re.findall(r"(?:'[^']*'|\S)+", line)
    return list({word.partition("=")[0]: word for word in words}.values())


def following(way, message, words):
    """The command's words, changed as the message says."""
    words = {word.partition("=")[0]: word for word in words}
    blamed = message.partition("=")[0]
    for key, _, value in (word.partition("=") for word in words_of(way)):
        if key == "it" and (found := re.search(r"(?i)set it to (\w+)", message)):
            words[blamed] = f"{blamed}={found[1]}"
        elif key == "it" or re.match(r"-\w", key):
            assert re.search(rf"(?i)leave {key.lstrip('-')} out", message)
            del words[blamed if key == "it" else key[1:]]
        elif value:
            assert re.sub(r"(?<=data\.features)\.h.*", "", key) in message
            words[key] = f"{key}={value}"
        else:
            *_, found = re.finditer(rf"(?<![\w.]){key}=(\{{.*\}}|\w+)", message)
            words[key] = found[0]
    return list(words.values())


@pytest.fixture
def run(tmp_path_factory, monkeypatch, capsys):
    """Runs commands in a new folder of the files, and gives the last one's status and error."""

    def in_new_folder(commands):
        monkeypatch.chdir(tmp_path_factory.mktemp("advice"))
        for name, text in FILES.items():
            Path(name).write_text(text, "utf-8")
        LOG.to_parquet("log.parquet")
        pd.DataFrame({"id": ["i1"], "vector": [[0.5] * 4]}).to_parquet("vectors.parquet")
        *earlier, last = map(main, commands)
        assert not any(earlier)
        return last, capsys.readouterr().err.rpartition("Error: ")[2]

    return in_new_folder


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].rpartition("path=")[2])
def test_each_way_out_works(case, run):
    lines = case[0].split(" ; ")
    advised = next((place for place, line in enumerate(lines) if line[0] == "*"), -1)
    commands = [words_of(line.lstrip("*")) for line in lines]
    status, message = run(commands)
    assert status == 2
    words = commands[advised]
    for way in case[1:]:
        commands[advised] = following(way, message, words)
        status, then = run(commands)
        assert status == 0, f"{message}\n{commands[advised]}\n{then}"
