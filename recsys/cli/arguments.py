"""The commands' flags and help."""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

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


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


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


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _ArgumentParser(
        prog="recsys",
        description="Train recommendation models with sharded embedding tables.",
        epilog="For several ranks: torchrun --nproc-per-node 2 -m recsys COMMAND ...",
    )
    parser.add_argument("--version", action="version", version=installation.version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, epilog: str | None = None) -> argparse.ArgumentParser:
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

    _with_hydra_flags(_with_primary(_with_settings(add("train", _TRAIN_HELP))))

    inspect = add("inspect", "example: recsys inspect clicks.csv data.label=clicked")
    inspect.add_argument("file", metavar="FILE", help="a file, a folder or a glob")
    _with_settings(inspect)
    _with_output(inspect, "the data config to write (default: FILE's name, with .yaml)", False)

    _with_primary(_with_settings(add("prepare")))
    plan = add("plan", "example: recsys plan cluster.world_size=8 cluster.device_gb=80")
    _with_primary(_with_settings(plan))

    evaluate = _with_labelled_rows(_with_model(add("evaluate")))
    evaluate.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="give the metrics for each value or range of a feature, or of any column of FILE",
    )
    evaluate.add_argument(
        "--metric-class",
        dest="metric_classes",
        action="append",
        default=[],
        metavar="MODULE.CLASS",
        help="a torchmetrics.Metric to add, with the arguments that the run gave it; may repeat",
    )

    compare = _with_model(add("compare"))
    compare.add_argument("other", metavar="OTHER", type=Path, help="a second run or export")
    compare.add_argument("--other-class", metavar="MODULE.CLASS", help="--model-class for OTHER")
    _with_labelled_rows(compare)

    explain = _with_labelled_rows(_with_model(add("explain")))
    explain.add_argument("--metric", help="what to measure (default: auc, rmse or recall)")
    explain.add_argument(
        "--rows", type=int, default=200_000, metavar="N", help="the most to use (default: 200000)"
    )

    predict = _with_histories(_with_model(add("predict")))
    predict.add_argument("file", metavar="FILE", help="rows to score; no label is needed")
    _with_output(predict, "a .csv or .parquet file; the scores are in column `score`")
    predict.add_argument(
        "--keep",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="COLUMN",
        help="carry a column of FILE along; repeat it, or separate names with commas",
    )

    recommend = _with_model(add("recommend"))
    _with_output(recommend, "a .csv or .parquet file")
    recommend.add_argument(
        "--top-k", type=int, default=10, metavar="K", help="items for each user (default: 10)"
    )

    export = _with_model(add("export"), of_a_run=True)
    export.add_argument("folder", metavar="FOLDER", type=Path, help="the folder to write")
    export.add_argument("--int8", action="store_true", help="store the tables in 8 bits")
    export.add_argument(
        "--replace", action="store_true", help="take the place of an export in FOLDER, at once"
    )
    export.add_argument(
        "--faiss", action="store_true", help="add an approximate index, for millions of items"
    )

    vectors = add("vectors", "example: recsys vectors exported item --output items.parquet")
    vectors.add_argument("folder", metavar="EXPORT", type=Path, help="a retrieval model's export")
    vectors.add_argument("role", choices=("item", "user"), help="whose vectors")
    _with_output(vectors, "a .parquet file, with the columns `id` and `vector`")

    _with_server_flags(add("serve", _SERVE_HELP))

    report = add("report")
    report.add_argument(
        "runs", metavar="RUN", type=Path, nargs="+", help="runs' folders, or a sweep's"
    )
    _with_output(report, "the page to write (default: RUN/report.html, or comparison.html)", False)

    add("cache", "RECSYS_CACHE_DIR chooses the folder.").add_argument(
        "--prune", action="store_true", help="remove the entries that no existing run uses"
    )

    add("doctor")
    return parser, dict(subparsers.choices)


def _with_server_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, kind: type, default: object, help: str, metavar: str = "N") -> None:
        help += "" if default is None else f" (default: {default})"
        parser.add_argument(name, type=kind, default=default, metavar=metavar, help=help)

    parser.add_argument("export", metavar="EXPORT", type=Path, help="an export's folder")
    flag("--host", str, "127.0.0.1", "any but loopback needs RECSYS_SERVE_TOKEN", "ADDRESS")
    flag("--port", int, 8000, "0 takes a free one")
    parser.add_argument(
        "--allow-anonymous", action="store_true", help="listen on any address without a token"
    )
    flag("--workers", int, 1, "processes that answer; one for each core")
    flag("--ranker", Path, None, "orders what EXPORT retrieves, and answers /score", "EXPORT")
    flag("--candidates", int, None, "items retrieved for the ranker (default: 200)")
    flag("--max-body-mb", float, 8, "a request's size, after decompression", "MB")
    flag("--max-rows", int, 10_000, "rows in a request")
    flag("--max-top-k", int, 1000, "items in a recommendation")
    flag("--max-waiting", int, 128, "unanswered requests in each worker")
    flag("--patience-seconds", int, 25, "for a body to arrive, and for requests at SIGTERM", "S")
    flag("--watch-seconds", float, 1, "between looks for a replaced export", "S")
    flag("--max-copy-mb", float, 2000, "a larger export is used in place, and not copied", "MB")
    flag("--model-class", str, None, "your own model, if its export has no ONNX", "MODULE.CLASS")
    flag("--ranker-class", str, None, "the same for the ranker", "MODULE.CLASS")


def _with_settings(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="settings, in any order"
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        type=Path,
        metavar="FOLDER",
        help="your own options and recipes, as in FOLDER/experiment/NAME.yaml",
    )
    return parser


def _with_primary(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    flag = parser.add_argument
    flag("-cp", "--config-path", metavar="FOLDER", help="the folder of your own primary config")
    flag("-cn", "--config-name", metavar="NAME", default="config", help="that config's name")
    return parser


def _with_hydra_flags(parser: argparse.ArgumentParser) -> None:
    flag, action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    action("-m", "--multirun", action="store_true", help="train once for each value in key=a,b,c")
    action(
        "-r", "--run", dest="once", action="store_true", help="train once, whatever hydra.mode says"
    )
    action("-c", "--cfg", choices=("job", "hydra", "all"), help="show the settings, and stop")
    flag("--resolve", action="store_true", help="with --cfg: fill in each ${...}")
    flag("-p", "--package", metavar="KEY", help="with --cfg: show this part alone")
    topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    help = f"what Hydra knows of {', '.join(topics)}"
    action("-i", "--info", nargs="?", const="all", choices=topics, metavar="TOPIC", help=help)
    action("--hydra-help", action="store_true", help="show Hydra's own groups")
    flag("-h", "--help", action="store_true", help="show this help message and exit")


def _with_model(parser: argparse.ArgumentParser, of_a_run: bool = False) -> argparse.ArgumentParser:
    if of_a_run:
        parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder")
    else:
        help = "the folder of a run or of an export"
        parser.add_argument("source", metavar="RUN_OR_EXPORT", type=Path, help=help)
    parser.add_argument(
        "--model-class",
        metavar="MODULE.CLASS",
        help="a model of your own, which a run needs, and an export's graph doesn't",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="cuda runs an export in torch, and not as its graph (default: auto)",
    )
    return parser


def _with_labelled_rows(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="labelled rows (default: the run's own)"
    )
    return _with_histories(parser)


def _with_histories(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--extend-histories",
        action="store_true",
        help="add FILE's own earlier rows to each row's built history, as a run's test part does",
    )
    return parser


def _with_output(parser: argparse.ArgumentParser, help: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, metavar="OUT", help=help)
