"""What a life can vary, what the product must refuse, and a case's settings.

The values come from the config groups and the settings' types, so a new option joins by existing.
One that needs settings of its own fails here until it has an entry below.
"""

from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recsys.config import options
from recsys.data.declarations import LabelKind
from recsys.data.kinds.base import kind_classes
from recsys.data.settings import Split
from recsys.embedding.options import BackendName, Sharding
from recsys.growing.growth import Evict
from recsys.optim.moments import MomentRule
from tests.life_cycle import own
from tests.life_cycle.stages import Life
from tests.support.oracle import RULES, group_classes

WIDTH = 8
COUNTING = [
    name for name, it in group_classes("model").items() if not getattr(it, "takes_steps", True)
]
"""No option of training applies to these, so their lives are in test_recommender.py."""
AXES = {
    "model": [name for name in options("model") if name not in COUNTING],
    "optimizer": options("optimizer"),
    "reach": ["touched", "all"],
    "frozen": ["none", "one", "all"],
    "init": ["null", *options("init")],
    "dtype": options("dtype"),
    "placement": options("placement"),
    "backend": get_args(BackendName),
    "sharding": get_args(Sharding),
    "feature": sorted(kind_classes()),
    "label": [*get_args(LabelKind), "several", "some missing", "drawn", "none"],
    "split": get_args(Split),
    "vocabulary": ["fixed", *get_args(Evict)],
    "schedule": options("schedule"),
    "dense_init": ["default", "xavier_normal"],
    "dense_optimizer": ["adam", "muon"],
    "average": ["false", "0.7"],
    "ranks": [1, 2, 3],
}
PLAIN = {
    "model": "dcn_v2",
    "optimizer": "adagrad",
    "reach": "touched",
    "frozen": "none",
    "init": "null",
    "dtype": "fp32",
    "placement": "device",
    "backend": "auto",
    "sharding": "auto",
    "feature": "id",
    "label": "binary",
    "split": "random",
    "vocabulary": "fixed",
    "schedule": "constant",
    "dense_init": "default",
    "dense_optimizer": "adam",
    "average": "false",
    "ranks": 2,
}
MODELS = {name: group_classes("model").get(name, own.Ranker) for name in AXES["model"]}
_RULES = RULES | {"custom": own.Momentum}
_FIRST_ORDER = ("fm", "deepfm", "wide_and_deep")
_BY_COLUMN = ("column_wise", "table_column_wise", "grid")
_FBGEMM_ON_A_CPU = ("sgd", "adagrad", "rowwise_adagrad", "ensemble_rowwise_adagrad")

REFUSED = [
    ("label", ["drawn"], "model", [m for m in MODELS if MODELS[m].trained_on != "labels"]),
    ("feature", ["counter"], "model", [m for m in MODELS if MODELS[m].trained_on != "labels"]),
    ("feature", ["counter"], "label", ["none"]),
    ("label", ["none"], "model", [m for m in MODELS if MODELS[m].trained_on == "labels"]),
    (
        "label",
        ["several", "some missing"],
        "model",
        [*_FIRST_ORDER, "logistic_regression", "final_mlp"],
    ),
    ("sharding", _BY_COLUMN, "optimizer", [r for r in _RULES if not _RULES[r].elementwise]),
    ("sharding", ["table_row_wise", "table_column_wise", "grid"], "model", ["din"]),
    ("backend", ["fbgemm"], "optimizer", [r for r in _RULES if r not in _FBGEMM_ON_A_CPU]),
    ("backend", ["fbgemm"], "average", ["0.7"]),
    ("backend", ["fbgemm"], "dtype", ["bf16"]),
    ("backend", ["fbgemm"], "placement", ["disk", "disk_state"]),
    ("backend", ["fbgemm"], "model", ["logistic_regression"]),
    ("dense_init", ["xavier_normal"], "model", ["logistic_regression", "fm"]),
]

_FEATURES = {
    "id": "{kind:id,column:city,hash_rows:7}",
    "list": "{kind:list,column:tags,weights:tag_weights}",
    "buckets": "{kind:buckets,column:price,buckets:4}",
    "cross": "{kind:cross,columns:[city,item]}",
    "counter": "{kind:counter,by:[city,item],half_life:2d}",
    "history": "{kind:history,max_length:4}",
}
# Any other kind is given a column of the type that it reads.
_COLUMNS = {"id": "city", "list": "tags", "text": "query", "number": "price", "vector": "look"}
_COLUMNS["time"] = "time"
_LABELS = {
    "binary": ["data.label=clicked"],
    "regression": ["data.label=spent", "data.label_kind=regression"],
    "several": ["data.labels={clicked:{kind:binary},spent:{kind:regression}}"],
    "some missing": ["data.labels={clicked:{kind:binary},stayed:{kind:regression}}"],
    "drawn": ["data.negatives=2"],
    "none": [],
}
_SEQUENCE = [
    *("data.features.before={kind:history,max_length:3}", "data.sequence=before"),
    *("data.features.mood={kind:id,column:city}", "model.item_side=[mood]", "model.top_k=[3]"),
]
# Where rows all but tie, rounding would decide the AUC. A number tells them apart.
_LEVEL = "data.features.level={kind:number,column:price}"
_NEEDS = {
    ("model", "custom"): ["model._target_=tests.life_cycle.own.Ranker"],
    ("model", "din"): ["data.features.before={kind:history,max_length:3}", "model.attention=[6,4]"],
    ("model", "hstu"): [*_SEQUENCE, "model.negatives=all", "model.heads=2", "data.repeats=true"],
    ("model", "sasrec"): [
        *(*_SEQUENCE, "model.negatives=5", "model.user_side=[asked]", "data.session=user"),
        "data.features.asked={kind:list,column:tags}",
    ],
    ("model", "two_tower"): ["model.top_k=[3]"],
    ("optimizer", "custom"): ["optimizer._target_=tests.life_cycle.own.Momentum"],
    # Events in every stage, and between any two of them rows that lag.
    ("optimizer", "ensemble_rowwise_adagrad"): ["optimizer.step_ema=1", "optimizer.step_swap=2"],
    ("optimizer", "rowwise_rmsprop"): ["optimizer.weight_decay=0.1", "optimizer.eps=0.1"],
    ("schedule", "step"): ["schedule.every=2"],
    ("schedule", "warmup"): ["schedule.warmup_steps=4"],
    ("init", "constant"): ["init.value=0.1", _LEVEL],
    ("frozen", "all"): [_LEVEL],
    # A drawn item keeps its row's price, and may share row 0 with the row's own item.
    ("label", "drawn"): [_LEVEL, "data.features.own={kind:vector,column:look}"],
}


def _feature(kind):
    return _FEATURES.get(kind) or f"{{kind:{kind},column:{_COLUMNS[kind_classes()[kind].reads]}}}"


def allowed(case):
    return not any(case.get(a) in xs and case.get(b) in ys for a, xs, b, ys in REFUSED)


def write_files(folder):
    """`log.csv`, a later `test.csv` with one row for each user, and vectors for some items."""
    rng = np.random.default_rng(0)

    def write(name, users, times, items):
        rows = len(users)
        item = rng.integers(items, size=rows)
        tags = [rng.choice(list("abcde"), rng.integers(4), replace=False) for _ in range(rows)]
        columns = {
            "user": [f"u{user}" for user in users],
            "item": [f"i{number}" for number in item],
            "time": 1_700_000_000 + 40_000 * times,
            "city": rng.choice(["Oslo", "Lima", "Pune", ""], rows),
            "tags": ["|".join(its) for its in tags],
            "tag_weights": ["|".join(f"{rng.random():.2f}" for _ in its) for its in tags],
            "price": rng.lognormal(size=rows).round(2),
            "clicked": (item % 2) ^ (rng.random(rows) < 0.2),
            "spent": (5 * item + rng.normal(size=rows)).round(2),
        }
        columns["query"] = [f"Café {', '.join(its)}?" if len(its) else "" for its in tags]
        columns["look"] = [f"[{i / 7:.3f}, {i % 3}, -1e-2]" if i else "" for i in item]
        columns["stayed"] = pa.array(columns["spent"], mask=columns["clicked"] == 0)
        pyarrow.csv.write_csv(pa.table(columns), folder / name)

    write("log.csv", rng.integers(20, size=120), np.arange(120), items=17)
    write("test.csv", np.arange(23), np.full(23, 130), items=19)  # Some of both are new.
    for width in (1, WIDTH):
        vectors = rng.normal(0, 0.1, (12, width)).tolist()
        table = pa.table({"id": [f"i{number}" for number in range(12)], "vector": vectors})
        pyarrow.parquet.write_table(table, folder / f"vectors-{width}.parquet")


def life_of(case, files, folder, *more, own_class=None):
    own_class = own_class or (MODELS["custom"] if case["model"] == "custom" else None)
    return Life([*settings_of(case, files), *more], folder, files / "test.csv", own_class, True)


def settings_of(case, folder):
    linear_only = case["model"] == "logistic_regression"
    user, item = (name + "_linear" * linear_only for name in ("user", "item"))
    if getattr(MODELS[case["model"]], "reads_sequence", False):
        user = "mood"  # The user has no table there.
    settings = [
        *("data=file", f"data.path={folder}/log.csv", f"data.test_path={folder}/test.csv"),
        *("data.user=user", "data.item=item", "data.time=time", "data.infer=false"),
        f"data.features.extra={_feature(case['feature'])}",
        *_LABELS[case["label"]],
        f"data.split={case['split']}",
        *("device=cpu", "trainer.batch_size=10", "optimizer.lr=0.05"),
        # Where all rows look alike the gradients are mere rounding, which Adam would blow up.
        "dense_optimizer.eps=1e-3",
        *[f"embedding_dim={WIDTH}"] * (not linear_only),
        *(f"{key}={case[key]}" for key in ("model", "optimizer", "dtype", "placement")),
        *(f"{key}={case[key]}" for key in ("backend", "sharding", "schedule", "dense_init")),
        f"optimizer.reach={case['reach']}",
        f"dense_optimizer={case['dense_optimizer']}",
        f"trainer.average={case['average']}",
        *(setting for pair in case.items() for setting in _NEEDS.get(pair, [])),
        *{"none": [], "one": [f"tables.{user}.frozen=true"], "all": ["tables.*.frozen=true"]}[
            case["frozen"]
        ],
    ]
    if case["vocabulary"] != "fixed":  # So small that steps evict, and some find no room.
        settings += ["data.vocabulary=growing", "tables.*.capacity=9", _LEVEL]
        settings += [f"tables.*.evict={case['vocabulary']}", "tables.item.admit_after=1"]
    if (case["model"], case["init"]) == ("two_tower", "constant"):  # No tower reads the level.
        settings += ["data.features.own={kind:vector,column:look}", "model.item_side=[own]"]
    if case["reach"] == "all" and issubclass(_RULES[case["optimizer"]], MomentRule):
        settings += ["optimizer.weight_decay=0.1", "optimizer.weight_decay_mode=l2"]
    if case["backend"] == "fbgemm" and case["model"] in _FIRST_ORDER:
        settings.append("tables.*_linear.backend=auto")  # FBGEMM has no tables of width 1.
    if case["init"] != "pretrained":
        return [*settings, f"init={case['init']}"]
    vectors = f"{folder}/vectors-{1 if linear_only else WIDTH}.parquet"
    return [*settings, f"tables.{item}.init={{_name_:pretrained,path:{vectors},id_column:id}}"]
