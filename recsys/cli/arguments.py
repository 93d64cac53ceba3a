"""The commands' flags and help."""

import argparse
import json
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from recsys.cli import commands, installation
from recsys.config_files import config_folders, options_in
from recsys.errors import UserError

Command = Callable[..., int | None]

_TRAIN_HELP = """\
examples:
  recsys train                                    a synthetic click log, no download
  recsys train data=file data.path=clicks.csv data.label=clicked
  recsys train optimizer=ensemble_rowwise_adagrad optimizer.step_mode=nesterov
  recsys train tables.user.optimizer=adam tables.user.optimizer.lr=0.01 'tables.item*.dim=32'
  recsys train --multirun optimizer.lr=0.01,0.05,0.1
  recsys train -m hydra/sweeper=optuna 'optimizer.lr=tag(log,interval(0.001,1))'
  recsys train experiment=runs/first/config.yaml trainer.epochs=20      continue a run
  torchrun --nproc-per-node 2 -m recsys train     on two ranks

keys:
  embedding_dim sharding backend tables.<name>.* trainer.* checkpoint.* export.* cluster.*
  prepare.* seed run_dir init_from drop_ids_after device comm_dtype hang_seconds hydra.*
  --cfg job shows them all, and a name that is not known is answered with the choices.

groups:"""

_SERVE_HELP = """\
examples:
  recsys serve exported                       then open http://127.0.0.1:8000/docs
  recsys serve towers --ranker din            /recommend retrieves and then ranks
  RECSYS_SERVE_TOKEN=... recsys serve exported --host 0.0.0.0 --workers 4

The server follows EXPORT: replace it, as with `recsys export RUN EXPORT --replace`."""


class _Parser(argparse.ArgumentParser):
    """Raises its errors, and declares each argument as its help shows it."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def flag(self, usage: str, help: str, **options: Any) -> None:
        """Add `-o --output OUT`, or a switch such as `--int8`. A default gives the type."""
        *names, last = usage.split()
        if last.startswith("-"):
            self.add_argument(*names, last, action="store_true", help=help)
            return
        if default := options.get("default"):
            help += f" (default: {default})"
            options.setdefault("type", type(default))
        self.add_argument(*names, metavar=last, help=help, **options)

    def folder(self, name: str, metavar: str, help: str, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, type=Path, help=help, **options)

    def output(self, help: str, required: bool = True) -> None:
        self.flag("-o --output OUT", help, type=Path, required=required)

    def settings(self, primary: bool = True) -> None:
        help = "settings, in any order"
        self.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=help)
        help = "your own options and recipes, as in FOLDER/experiment/NAME.yaml"
        self.flag("-cd --config-dir FOLDER", help, type=Path)
        if primary:
            self.flag("-cp --config-path FOLDER", "the folder of your own primary config")
            self.flag("-cn --config-name NAME", "that config's name", default="config")

    def model(self, of_a_run: bool = False) -> Self:
        if of_a_run:
            self.folder("run", "RUN", "a run's folder")
        else:
            self.folder("source", "RUN_OR_EXPORT", "the folder of a run or of an export")
        help = "a model of your own, which a run needs, and an export's graph doesn't"
        self.flag("--model-class MODULE.CLASS", help)
        help = "cuda runs an export in torch, and not as its graph"
        self.flag("--device {auto,cpu,cuda}", help, choices=("auto", "cpu", "cuda"), default="auto")
        return self

    def file(self, help: str = "labelled rows (default: the run's own)", nargs: Any = "?") -> Self:
        self.add_argument("file", metavar="FILE", nargs=nargs, help=help)
        help = "add FILE's own earlier rows to each row's built history, as a run's test split does"
        self.flag("--extend-histories", help)
        return self


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """Return the command that a command line names, and its arguments."""
    parser, subparsers = _parsers()
    if not argv:
        return parser.print_help, {}
    if argv[0] not in subparsers:
        if "=" in argv[0]:
            parser.error(f"name a command first, as in `recsys train {argv[0]}`")
        parser.parse_args(argv)
        parser.error("name a command first")
    # Intermixed, so that a flag may stand between two settings.
    arguments = vars(subparsers[argv[0]].parse_intermixed_args(argv[1:]))
    if arguments.pop("help", False):
        return partial(_help_with_groups, subparsers[argv[0]]), arguments
    installation.require_install_for(argv[0])
    return getattr(commands, argv[0]), arguments


def _help_with_groups(parser: argparse.ArgumentParser, **flags: Any) -> None:
    folders = config_folders(flags["config_dir"], flags["config_path"])
    parser.print_help()
    for group in sorted({path.name for folder in folders for path in folder.iterdir()}):
        if options := options_in(folders, group):
            line = f"{group}: {', '.join(options)}"
            print(textwrap.fill(line, 96, initial_indent="  ", subsequent_indent="      "))


def _parsers() -> tuple[_Parser, dict[str, Any]]:
    parser = _Parser(
        prog="recsys",
        description="Train recommendation models with sharded embedding tables.",
        epilog="For several ranks: torchrun --nproc-per-node 2 -m recsys COMMAND ...",
    )
    parser.add_argument("--version", action="version", version=installation.version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, epilog: str | None = None) -> _Parser:
        summary = getattr(commands, name).__doc__
        return subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog,
            allow_abbrev=False,
            add_help=name != "train",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    _add_train_flags(add("train", _TRAIN_HELP))

    inspect = add("inspect", "example: recsys inspect clicks.csv data.label=clicked")
    inspect.add_argument("file", metavar="FILE", help="a file, a folder or a glob")
    inspect.settings(primary=False)
    inspect.output("the data config to write (default: FILE's name, with .yaml)", required=False)

    add("prepare").settings()
    add("plan", "example: recsys plan cluster.world_size=8 cluster.device_gb=80").settings()

    evaluate = add("evaluate").model().file()
    evaluate.flag("--ranker RANKER", "a run or export that orders what is retrieved", type=Path)
    evaluate.flag("--candidates N", "items retrieved for the ranker (default: 200)", type=int)
    evaluate.flag("--ranker-class MODULE.CLASS", "--model-class for RANKER")
    repeated = partial(evaluate.flag, action="append", default=[])
    help = "give the metrics for each value or range of a feature, or of any column of FILE"
    repeated("--by COLUMN", help)
    help = "a torchmetrics.Metric to add, with the arguments that the run gave it; may repeat"
    repeated("--metric-class MODULE.CLASS", help, dest="metric_classes")

    compare = add("compare").model()
    compare.folder("other", "OTHER", "a second run or export")
    compare.flag("--other-class MODULE.CLASS", "--model-class for OTHER")
    compare.file()

    explain = add("explain").model().file()
    explain.flag("--metric METRIC", "what to measure (default: auc, rmse or recall)")
    explain.flag("--rows N", "the most to use", default=200_000)

    predict = add("predict").model().file("rows to score; no label is needed", nargs=None)
    predict.output("a .csv or .parquet file; the scores are in column `score`")
    help = "carry a column of FILE along; repeat it, or separate names with commas"
    predict.flag("--keep COLUMN", help, action="extend", type=lambda it: it.split(","), default=[])

    _add_recommend_flags(add("recommend").model())

    export = add("export").model(of_a_run=True)
    export.folder("folder", "FOLDER", "the folder to write")
    export.flag("--int8", "store the tables in 8 bits")
    export.flag("--replace", "take the place of an export in FOLDER, at once")
    export.flag("--faiss", "add an approximate index, for millions of items")

    vectors = add("vectors", "example: recsys vectors exported item --output items.parquet")
    vectors.folder("folder", "EXPORT", "a retrieval model's export")
    vectors.add_argument("role", choices=("item", "user"), help="whose vectors")
    vectors.output("a .parquet file, with the columns `id` and `vector`")

    _add_serve_flags(add("serve", _SERVE_HELP))

    report = add("report")
    report.folder("runs", "RUN", "runs' folders, or a sweep's", nargs="+")
    report.output("the page to write (default: RUN/report.html, or comparison.html)", False)

    cache = add("cache", "RECSYS_CACHE_DIR chooses the folder.")
    cache.flag("--prune", "remove the entries that no existing run uses")

    add("doctor")
    return parser, dict(subparsers.choices)


def _add_recommend_flags(parser: _Parser) -> None:
    parser.output("a .csv or .parquet file")
    parser.flag("--top-k K", "items for each user", default=10)
    for name, dest, help in (
        ("user", "users", "a user to recommend for (default: all)"),
        ("exclude", "exclude", "an item to leave out"),
        ("only", "only", "an item to choose from (default: all)"),
    ):
        parser.flag(f"--{name} ID", f"{help}; may repeat", dest=dest, action="append")
        help = f"a text file with a --{name} on each line"
        parser.flag(f"--{name}-file FILE", help, dest=dest, action="extend", type=_lines)
    help = """conditions on the item, as in '{"section": ["sport"], "price": {"max": 50}}'"""
    parser.flag("--where JSON", help, type=_json, action=_Merge)
    parser.flag("--max-age AGE", "such as 6h, from an item's first event to the log's last")


class _Merge(argparse.Action):
    """Gathers the objects of a flag that repeats."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        known = getattr(namespace, self.dest) or {}
        for name in known.keys() & values.keys():
            parser.error(f"{flag} names {name!r} twice")
        setattr(namespace, self.dest, known | values)


def _lines(path: str) -> list[str]:
    try:
        return [line for line in Path(path).read_text("utf-8-sig").split("\n") if line]
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"could not read {path}: {error}") from None


def _json(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError(f'{text!r} is no JSON object, such as {{"section": "sport"}}')


def _weight(text: str) -> dict[str, float]:
    task, _, weight = text.rpartition("=")
    with suppress(ValueError):
        return {task: float(weight)}
    raise argparse.ArgumentTypeError(f"{text!r} is not like clicked=0.5")


def _add_serve_flags(parser: _Parser) -> None:
    flag, real = parser.flag, partial(parser.flag, type=float)
    parser.folder("export", "EXPORT", "an export's folder")
    flag("--host ADDRESS", "any but loopback needs RECSYS_SERVE_TOKEN", default="127.0.0.1")
    flag("--port N", "0 takes a free one", default=8000)
    flag("--allow-anonymous", "listen on any address without a token")
    flag("--workers N", "processes that answer; one for each core", default=1)
    flag("--ranker EXPORT", "orders what EXPORT retrieves, and answers /score", type=Path)
    flag("--candidates N", "items retrieved for the ranker (default: 200)", type=int)
    help = "a task's weight in the ranker's order; may repeat, and other tasks get 0"
    flag("--blend TASK=WEIGHT", help, type=_weight, action=_Merge)
    flag("--served FOLDER", "keep what /recommend and /score answer there", type=Path)
    flag("--events FOLDER", "take POST /events and /items, and keep them there", type=Path)
    real("--max-body-mb MB", "a request's size, after decompression", default=8)
    flag("--max-rows N", "rows in a request", default=10_000)
    flag("--max-top-k N", "items in a recommendation", default=1000)
    flag("--max-waiting N", "unanswered requests in each worker", default=128)
    flag("--patience-seconds S", "for a body to arrive, and for requests at SIGTERM", default=25)
    real("--watch-seconds S", "between looks for a replaced export", default=1)
    real("--max-copy-mb MB", "a larger export is used in place, and not copied", default=2000)
    flag("--model-class MODULE.CLASS", "your own model, if its export has no ONNX")
    flag("--ranker-class MODULE.CLASS", "the same for the ranker")


def _add_train_flags(parser: _Parser) -> None:
    parser.settings()
    flag, action = parser.flag, parser.add_mutually_exclusive_group().add_argument
    action("-m", "--multirun", action="store_true", help="train once for each value in key=a,b,c")
    action("-r", "--run", action="store_true", help="train once, whatever hydra.mode says")
    action("-c", "--cfg", choices=("job", "hydra", "all"), help="show the settings, and stop")
    flag("--resolve", "with --cfg: fill in each ${...}")
    flag("-p --package KEY", "with --cfg: show this part alone")
    topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    help = f"what Hydra knows of {', '.join(topics)}"
    action("-i", "--info", nargs="?", const="all", choices=topics, metavar="TOPIC", help=help)
    action("--hydra-help", action="store_true", help="show Hydra's own groups")
    flag("-h --help", "show this help message and exit")
