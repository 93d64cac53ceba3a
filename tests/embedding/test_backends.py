"""Choosing a backend, and what each does with threads, memory and bad input."""

import inspect

import pytest
import torch

from recsys import optim
from recsys.embedding import Dtypes, Placement
from recsys.embedding.backends.choice import choose_backend
from recsys.embedding.bags import Bags
from recsys.errors import UserError
from tests.support.lookups import (
    FULL_BACKENDS,
    KERNEL_BACKENDS,
    assert_near,
    make_lookup,
    random_bags,
    train,
    weights_of,
    whole_table,
)
from tests.support.oracle import RULES

pytestmark = pytest.mark.quick
MANAGED_MOMENTUM = Placement(state="managed")


@pytest.mark.parametrize(
    ("width", "options", "backend", "reason"),
    [
        (16, {}, "fbgemm", ""),
        (
            16,
            {"optimizer": optim.PartialRowwiseAdam(), "placement": MANAGED_MOMENTUM},
            "fbgemm",
            "",
        ),
        (
            16,
            {
                "optimizer": optim.EnsembleRowwiseAdagrad(),
                "placement": Placement(states={"ema": "host"}),
            },
            "triton",
            "table by table",
        ),
        (16, {"optimizer": optim.EnsembleRowwiseAdagrad()}, "triton", "table by table"),
        (
            16,
            {"optimizer": optim.EnsembleRowwiseAdagrad(), "placement": MANAGED_MOMENTUM},
            "fbgemm",
            "only fbgemm has unified memory",
        ),
        (16, {"optimizer": optim.Lamb(), "backend": "fbgemm"}, "fbgemm", ""),
        (16, {"optimizer": optim.Lamb()}, "triton", "divides by zero"),
        (16, {"optimizer": optim.Ftrl()}, "triton", "has no ftrl"),
        (10, {}, "triton", "multiple of 4"),
        (2048, {}, "fbgemm", ""),
        (2052, {}, "triton", "at most 2048 wide"),
        (8192, {}, "triton", "at most 2048 wide"),
        (8196, {}, "portable", "at most 8192 wide"),
        (16, {"dtype": Dtypes("bf16")}, "triton", "bf16"),
        (16, {"placement": Placement(state="host")}, "triton", "place host"),
        (16, {"placement": Placement(state="disk")}, "portable", "place disk"),
    ],
)
def test_auto_on_cuda(width, options, backend, reason):
    chosen, why = choose_backend(whole_table("t", 100, width, "cuda", **options))
    assert chosen == backend
    assert reason in why if reason else not why


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        (
            "cuda",
            {"optimizer": optim.Ftrl(), "placement": MANAGED_MOMENTUM},
            "no ftrl. Use the place host",
        ),
        (
            "cuda",
            {"optimizer": optim.Adam(), "placement": Placement("managed")},
            "placement=managed_momentum",
        ),
        (
            "cuda",
            {"backend": "portable", "placement": Placement("managed")},
            "only fbgemm has unified",
        ),
        ("cuda", {"backend": "triton", "placement": Placement("managed")}, "only fbgemm has"),
        ("cuda", {"backend": "cpu"}, "device is cuda"),
        (
            "cpu",
            {"backend": "fbgemm", "optimizer": optim.RowwiseAdagrad(max_norm=1)},
            "ignores weight_decay",
        ),
        ("cpu", {"backend": "fbgemm", "placement": Placement("disk")}, "place disk"),
    ],
)
def test_what_no_backend_can_honour_is_refused(device, options, message):
    with pytest.raises(UserError, match=message):
        choose_backend(whole_table("t", 100, 16, device, **options))


@pytest.mark.parametrize(
    "name", [name for name in RULES if name not in ("ftrl", "rowwise_rmsprop")]
)
@pytest.mark.parametrize(
    "placement", [Placement(), MANAGED_MOMENTUM, Placement("managed_cached", "managed")]
)
def test_cuda_arguments_fit_the_installed_fbgemm(name, placement):
    theirs = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    from recsys.embedding.backends.fbgemm import module_arguments

    spec = whole_table(
        "t", 100, 16, "cuda", optimizer=RULES[name](), placement=placement, backend="fbgemm"
    )
    assert choose_backend(spec)[0] == "fbgemm"
    arguments = module_arguments([spec], [0], pooled=True)
    constructor = theirs.SplitTableBatchedEmbeddingBagsCodegen.__init__
    inspect.signature(constructor).bind(None, **arguments)
    assert arguments["optimizer"].value.removeprefix("exact_").replace(
        "row_wise", "rowwise"
    ) == name.removeprefix("ensemble_")
    assert f"OptimType.{arguments['optimizer'].name}," in inspect.getsource(constructor)
    # FBGEMM's own placement logic must put each array where the plan says.
    for array_name, array in spec.arrays().items():
        if array_name not in ("ema", "stamp"):
            is_weight, per_row = array_name == "weight", len(array.shape) == 1
            moved = arguments["uvm_non_rowwise_momentum"] and not is_weight and not per_row
            split = theirs.construct_split_state(
                arguments["embedding_specs"],
                per_row,
                is_weight,
                placement=theirs.EmbeddingLocation.MANAGED if moved else None,
            )
            assert split.placements[0].name.lower().replace("caching", "cached") == array.place


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("bad", [-1, 9, 2**40])
def test_an_id_out_of_range_is_refused(where, bad):
    lookup = make_lookup(where, [(20, 16), (9, 16)])
    with pytest.raises(
        UserError, match=f"id {bad} is out of range for table t1: it must be from 0 to 8"
    ):
        lookup(
            Bags.from_lengths(
                torch.tensor([19, bad]).to(where[1]), torch.ones(2, 1).long().to(where[1])
            )
        ).sum().backward()


@pytest.mark.parametrize("where", KERNEL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("lengths", [[3, -1], [1, 5]])
def test_the_kernel_refuses_lengths_that_leave_the_ids(where, lengths):
    ids, lengths = torch.tensor([1, 2]).to(where[1]), torch.tensor([lengths]).to(where[1])
    with pytest.raises(UserError, match="lengths"):
        make_lookup(where, [(9, 4)])(Bags.from_lengths(ids, lengths), training=False)


def test_a_second_lookup_in_one_step_is_refused():
    lookup = make_lookup(("cpu", "cpu"), [(9, 4)])
    bags = random_bags(lookup, torch.Generator().manual_seed(0))
    with pytest.raises(UserError, match="once a step"):
        (lookup(bags) + lookup(bags)).sum().backward()


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("shapes", [[(3_000_000, 1)], [(700, 16), (5, 16), (40_000, 16)]])
def test_the_kernel_gives_the_same_bits_on_any_number_of_threads(shapes, pooled, monkeypatch):
    results = []
    for backend, threads in (("cpu", 1), ("cpu", 2), ("cpu", 5), ("portable", 1)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        lookup = make_lookup(
            (backend, "cpu"), shapes, [2] * len(shapes), pooled, optimizer=optim.Adam(eps=0.1)
        )
        train(lookup, 2, batch_size=2000, weighted=len(shapes) == 1)
        results.append(torch.cat(weights_of(lookup)))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    assert_near(results[0], results[3].double())


def test_around_the_cpu_kernels_more_tables_add_no_tensor_operation():
    counts = []
    for tables in (2, 6):
        lookup = make_lookup(("cpu", "cpu"), [(9, 8)] * tables, optimizer=optim.Adam())
        train(lookup, 1)
        bags = random_bags(lookup, torch.Generator().manual_seed(0))
        with torch.profiler.profile(acc_events=True) as profile:
            lookup(bags).sum().backward()
        counts.append(len(profile.events()))
    assert counts[0] == counts[1]


def test_an_outputs_memory_is_reused_only_after_its_last_view_is_gone():
    ours, portable = (
        make_lookup((backend, "cpu"), [(50, 128)], [2]) for backend in ("cpu", "portable")
    )
    generator = torch.Generator().manual_seed(0)
    first, second = (random_bags(ours, generator, batch_size=9000) for _ in range(2))
    view = ours(first, training=False)[:, :4]
    address = ours(second, training=False).data_ptr()
    assert_near(view, portable(first, training=False)[:, :4].double())
    assert ours(second, training=False).data_ptr() == address != view.data_ptr()
