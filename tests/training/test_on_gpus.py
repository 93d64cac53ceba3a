"""On the pretend GPU, every option gives the CPU's model, and a steady step hardly waits."""

import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recsys import distributed
from recsys.app.training import open_trainer
from recsys.batch import Batch
from recsys.config import options
from recsys.errors import UserError
from recsys.models.layers import linear
from recsys.models.layers.indexing import take_rows
from recsys.training.device import tf32
from tests.life_cycle.axes import AXES, PLAIN, allowed, settings_of, write_files
from tests.support.gpu_runs import fit, waits_of
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits
from tests.support.runs import config_of, steps_saved, write_log

pytestmark = pytest.mark.simulated

BACKENDS = [name for name in AXES["backend"] if name not in ("auto", "cpu")]
# The device has no unified memory.
OFF_DEVICE = [name for name in AXES["placement"] if name != "device" and "managed" not in name]

_VARIED = {axis: AXES[axis] for axis in AXES if axis not in ("backend", "placement", "ranks")}
_VARIED["frozen"] = ["none", "none", "one"]
_VARIED["vocabulary"] = ["fixed"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_files(folder)
    return folder


def each_value_once(fixed):
    """A few cases that between them hold every value that goes with `fixed`."""
    plain = PLAIN | fixed
    left = {
        axis: [value for value in values if allowed(plain | {axis: value})]
        for axis, values in _VARIED.items()
    }
    cases = []
    while any(left.values()):
        case = plain
        for axis, values in left.items():
            if fitting := [value for value in values if allowed(case | {axis: value})]:
                case = case | {axis: fitting[0]}
                values.remove(fitting[0])
        cases.append(case)
    return cases


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_tables_on_the_device_a_step_waits_once_at_most(backend, files, tmp_path):
    cases = each_value_once({"backend": backend})
    for ranks, counts in waits_of([settings_of(case, files) for case in cases], tmp_path).items():
        for case, waits in zip(cases, counts, strict=True):
            # For each collection, `portable` counts the rows that any replica touched.
            replicas = ranks > 1 and case["sharding"] == "data_parallel" and backend == "portable"
            least = ranks > 1 or case["dense_optimizer"] == "muon" or backend == "portable"
            most = 3 if replicas else int(least)
            assert least <= waits.total() <= most, f"{ranks} ranks, {case}: {waits}"


def test_the_dense_part_adds_no_wait(tmp_path):
    plain = [*write_log(tmp_path / "log.csv"), "model.norm=batch", "trainer.clip_grad_norm=0.1"]
    names = [name for name in options("dense_optimizer") if name != "custom"]
    runs = [[*plain, f"dense_optimizer={name}", "schedule=cosine"] for name in names]
    own = ["loss._target_=torch.nn.BCEWithLogitsLoss", "trainer.watch=f1", "schedule=plateau"]
    runs.append([*plain, *own, "metrics.f1._target_=torchmetrics.classification.BinaryF1Score"])
    # A bias before batch norm has a gradient of mere rounding, which these would blow up.
    runs = [run + ["dense_optimizer.eps=1e-3"] * ("dense_optimizer=sgd" not in run) for run in runs]
    unfused = [
        any(f"dense_optimizer={it}" in run for it in ("sgd", "adagrad", "muon")) for run in runs
    ]
    for ranks, counts in waits_of(runs, tmp_path).items():
        assert [waits.total() for waits in counts] == [ranks > 1 or it for it in unfused], counts


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "fbgemm"])
def test_off_the_device_more_tables_add_no_wait(backend, tmp_path):
    logs = [write_log(tmp_path / f"{tables}.csv", "abcdef"[:tables]) for tables in (2, 6)]
    rule = ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=2", "optimizer.eps=1e-3"]
    runs = [
        [*log, *rule, f"backend={backend}", f"placement={placement}", "sharding=table_wise"]
        for placement in OFF_DEVICE
        if backend != "triton" or "disk" not in placement  # Its kernels can't reach a file.
        for log in logs
    ]
    for counts in waits_of(runs, tmp_path).values():
        totals = [waits.total() for waits in counts]
        assert totals[::2] == totals[1::2] and max(totals) <= 4, counts


@pytest.mark.parametrize("backend", BACKENDS)
def test_growing_tables_add_a_wait_only_on_several_ranks_and_a_stream_a_few(backend, tmp_path):
    log = [*write_log(tmp_path / "log.csv", "abcd"), f"backend={backend}", "optimizer.eps=1e-3"]
    log += ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=2", "sharding=row_wise"]
    log += ["data.vocabulary=growing", "tables.*.capacity=9", "trainer.batch_size=6"]
    streamed = ["data.stream=true", f"data.test_path={tmp_path}/test.csv"]
    write_log(tmp_path / "test.csv", "abcd", seed=1)
    runs = [log, [*log, *streamed], [*log, "placement=host"]][: 2 if backend == "fbgemm" else 3]
    for ranks, counts in waits_of(runs, tmp_path).items():
        growing, stream, *on_host = (waits.total() for waits in counts)
        assert growing == (2 if ranks > 1 else backend == "portable"), counts
        assert stream <= 3 + ranks and all(it <= 1 + ranks for it in on_host), counts


def _diverge(settings, folder):
    with open_trainer(config_of(settings, folder, "device=cuda")) as trainer:
        step = trainer.step
        batches = step.batches(0, 4)

        def weights():
            return [piece.tensor for piece in step.tables.pieces()] + [*step.model.parameters()]

        step.take(*next(batches))
        before = [it.clone() for it in weights()]
        number, batch, upcoming = next(batches)
        if distributed.rank() == distributed.world_size() - 1:
            batch.numbers[0] = torch.nan
        with pytest.raises(UserError, match="loss of step 2 is nan"):
            # Where the host doesn't wait, a sound step follows before it hears of the loss.
            for loss, _ in [step.take(number, batch, upcoming), step.take(*next(batches))]:
                loss.read()
        return step.tables.step, len(before) > 0 and all(map(torch.equal, before, weights()))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_that_is_not_finite_leaves_all_weights_untouched(backend, ranks, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), f"backend={backend}", "sharding=row_wise"]
    steps = 3 if ranks == 1 and backend != "portable" else 1
    assert (
        run_on_pretend_gpus(ranks, _diverge, settings, tmp_path / "run") == [(steps, True)] * ranks
    )


def _fit_with_a_bad_step(settings, folder):
    with open_trainer(config_of(settings, folder, "device=cuda")) as trainer:
        take = trainer.step.take

        def spoiled(number, batch, *others, **options):
            batch.numbers[: int(number == 4)] = torch.nan
            return take(number, batch, *others, **options)

        trainer.step.take = spoiled
        with pytest.raises(UserError, match="loss of step 4 is nan"):
            trainer.fit()
    return steps_saved(folder)


def test_a_loss_that_is_read_late_is_read_before_the_next_checkpoint(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "checkpoint.every=3", "trainer.eval_every=9"]
    assert run_on_pretend_gpus(1, _fit_with_a_bad_step, settings, tmp_path / "run") == [[3]]


def _bad_ids(settings, folder):
    with open_trainer(config_of(settings, folder, "device=cuda")) as trainer:
        step = trainer.step
        for where in ("on the host", "on the device"):
            for part, value, message in (
                ("values", 999, "id 999 is out of range"),
                ("values", -1, "id -1 is out of range"),
                ("lengths", -1, "lengths"),
            ):
                batch = step.loader.batch(0)
                batch = batch.uploaded(step.device) if where == "on the device" else batch
                getattr(batch.ids, part)()[3] = value
                with pytest.raises(UserError, match=message):
                    step.take(1, batch.uploaded(step.device))
        return step.tables.step


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_ids_are_refused_whether_they_come_before_the_upload_or_after(backend, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), f"backend={backend}"]
    assert run_on_pretend_gpus(1, _bad_ids, settings, tmp_path / "run") == [0]


def _pinning_threads(settings, folder):
    seen, pin = set(), Batch.pin_memory

    def note(batch):
        seen.add(
            (threading.current_thread() is threading.main_thread(), torch.cuda.current_device())
        )
        return pin(batch)

    with mock.patch.object(Batch, "pin_memory", note):
        fit(settings, folder, "device=cuda")
    return seen


def test_batches_are_pinned_in_another_thread_for_the_ranks_own_gpu(tmp_path):
    settings = write_log(tmp_path / "log.csv")
    seen = run_on_pretend_gpus(2, _pinning_threads, settings, tmp_path / "run")
    assert seen == [{(False, 0)}, {(False, 1)}]


def _use_of_tf32(settings, folder):
    seen = {}

    def note(when):
        seen.setdefault(when, set()).add(torch.backends.cuda.matmul.fp32_precision == "tf32")

    def watch(module, _, output):
        note("forward" if module.training else "evaluation")
        if output.requires_grad:
            output.register_hook(lambda _: note("backward"))

    with open_trainer(config_of(settings, folder, "device=cuda", "trainer.max_steps=2")) as trainer:
        trainer.step.model.module.register_forward_hook(watch)
        trainer.fit()
    note("afterwards")
    return seen


@pytest.mark.parametrize(("precision", "on"), [("fp32", False), ("tf32", True), ("auto", True)])
def test_tf32_is_on_unless_refused_and_only_within_a_step(precision, on, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), f"trainer.precision={precision}"]
    (seen,) = run_on_pretend_gpus(1, _use_of_tf32, settings, tmp_path / "run")
    assert seen == {"forward": {on}, "backward": {on}, "evaluation": {False}, "afterwards": {False}}
    assert ("train in TF32." in (tmp_path / "run" / "plan.txt").read_text()) == on


class _AtomicSums(TorchDispatchMode):
    """Notes the operations on floats whose order of summing a GPU leaves to chance."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name, target = operator.overloadpacket.__name__.rstrip("_"), (*arguments, None)[0]
        if isinstance(target, torch.Tensor) and target.is_cuda and target.is_floating_point():
            if name in ("index_add", "scatter_add"):
                places = arguments[2].sort(0 if name == "index_add" else arguments[1]).values
                if (places.diff(dim=0 if name == "index_add" else arguments[1]) == 0).any():
                    self.found.add(f"{name} into {list(target.shape)}")
            elif name in (
                "cumsum",
                "put",
                "scatter_reduce",
                "index_reduce",
                "_embedding_bag_backward",
            ):
                self.found.add(name)
        return operator(*arguments, **(options or {}))


def _atomic_sums_of_a_step(runs, folder):
    with _AtomicSums() as control:
        weights = torch.ones(2, device="cuda", requires_grad=True)
        weights.index_select(0, torch.zeros(2, device="cuda").long()).sum().backward()
    assert control.found == {"index_add into [2]"}
    found = {}
    for name, settings in runs.items():
        config = config_of(settings, folder / name, "device=cuda")
        with open_trainer(config) as trainer, _AtomicSums() as sums:
            trainer.step.take(*next(trainer.step.batches(0, 2)))
        found[name] = sums.found
    return found


def test_no_model_sums_atomically_so_a_gpu_repeats_a_run_bit_for_bit(files, tmp_path):
    runs = {}
    for model in AXES["model"]:
        case = PLAIN | {"model": model, "feature": "list"}
        runs[model] = [*settings_of(case, files), "backend=portable"]
    assert {"din", "sasrec", "hstu"} <= runs.keys()
    (found,) = run_on_pretend_gpus(1, _atomic_sums_of_a_step, runs, tmp_path)
    assert found == {model: set() for model in runs}


def _waits_of_evaluation(settings, folder):
    with open_trainer(config_of(settings, folder, "device=cuda")) as trainer:
        step, counts = trainer.step, []
        batches = [step.loader.batch(number) for number in range(5)]
        for some in (batches[:1], batches[:1], batches):
            with counting_waits() as waits:
                step.objective.evaluate(step.model, some)
            counts.append(waits)
    return counts[2] - counts[1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("backend", BACKENDS)
def test_evaluation_waits_for_no_batch_but_to_exchange_its_ids(backend, ranks, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), f"backend={backend}", "data.group=user"]
    for waits in run_on_pretend_gpus(ranks, _waits_of_evaluation, settings, tmp_path / "run"):
        assert waits.total() <= 4 * (ranks > 1) and all("transfer.py" in it for it in waits), waits


def test_without_fbgemms_cuda_kernels_a_step_waits_no_more(files, tmp_path):
    cases = [
        PLAIN | {"sharding": name, "backend": "triton"} for name in ("row_wise", "column_wise")
    ]
    cases.append(cases[0] | {"model": "din"})
    # With its usual eps, Adagrad blows up the rounding in one of DIN's tiny gradients.
    runs = [[*settings_of(case, files), "optimizer.eps=1e-3"] for case in cases]
    counts = waits_of(runs, tmp_path, bare=True)
    assert all(it.total() == (ranks > 1) for ranks in counts for it in counts[ranks]), counts


def _rows_and_their_gradient(device):
    values = torch.arange(6.0, device=device).view(3, 2).requires_grad_()
    taken = take_rows(values, torch.arange(20, device=device) ** 2 % 3)
    taken.backward(torch.arange(40.0, device=device).view(20, 2))
    return taken.tolist(), values.grad.tolist()


def test_rows_that_a_gpu_takes_from_copies_are_those_of_the_table():
    found = run_on_pretend_gpus(1, _rows_and_their_gradient, "cuda")
    assert found == [_rows_and_their_gradient("cpu")]


def _padded_products():
    shapes, layer = [], linear.Linear(13, 6).cuda()
    x = torch.randn(5, 13, device="cuda", requires_grad=True)

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.overloadpacket.__name__ in ("mm", "addmm"):
                shapes.extend(size for it in arguments[-2:] for size in it.shape)
            return operator(*arguments, **(options or {}))

    def results():
        y = layer(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]

    plain = results()
    with mock.patch.object(linear, "SMALLEST_PADDED", 1), tf32(), Products():
        padded = results()
    torch.testing.assert_close(padded, plain)
    return set(shapes)


def test_large_products_are_padded_for_tensor_cores_with_the_same_result():
    assert run_on_pretend_gpus(1, _padded_products) == [{5, 8, 16}]


def _sharing_between_streams(settings, folder):
    with open_trainer(config_of(settings, folder, "device=cuda")) as trainer:
        number, batch, upcoming = next(trainer.step.batches(0, 2))
        trainer.step.take(number, batch, upcoming)
        sides = [it._side._stream for it in trainer.step.tables._collections]
    whole = torch.arange(10**5).pin_memory()
    sliced = replace(trainer.step.loader.batch(0), groups=whole[7:9]).pin_memory().to("cuda", True)
    uploaded = sliced.groups.untyped_storage().nbytes(), sliced.groups.tolist()
    return len(sides), len(set(map(id, sides))), upcoming.ids.offsets_or_none(), uploaded


def test_collections_share_a_side_stream_that_caches_nothing_and_a_slice_is_uploaded_alone(
    tmp_path,
):
    settings = [it for it in write_log(tmp_path / "log.csv") if not it.startswith("model")]
    found = run_on_pretend_gpus(
        1, _sharing_between_streams, [*settings, "model=fm"], tmp_path / "run"
    )
    assert found == [(2, 1, None, (16, [7, 8]))]
