from tests.support.jobs import SMALL_DATA, commands

MLPERF = ["plan", "experiment=mlperf_dlrm_v2"]


def test_the_mlperf_tables_fit_8_gpus_and_on_2_only_with_the_state_in_host_memory():
    two = [*MLPERF, "cluster.world_size=2"]
    [(eight, refused, moved)] = commands(1, MLPERF, two, [*two, "placement.state=host"])
    assert (eight[0], refused[0], moved[0]) == (0, 2, 0)
    assert all(f"cat_{index} " in eight[1] for index in range(26))
    assert "cat_" in refused[2]
    assert "host" in refused[2]
    assert "host" in moved[1]


def test_a_plan_needs_no_gpu_for_real_data_and_leaves_nothing_behind(tmp_path):
    cluster = ["cluster.world_size=4", "cluster.ranks_per_node=2", "cluster.device_gb=16"]
    [[(status, out, _)]] = commands(1, ["plan", *SMALL_DATA, *cluster])
    assert status == 0
    assert "fbgemm" in out
    assert not list(tmp_path.iterdir())


def test_a_plan_shows_the_dense_weights_and_refuses_those_that_cannot_fit():
    tables = ",".join(f"c{n}:{{rows:8}}" for n in range(100))
    wide = ["plan", "data=described", f"data.tables={{{tables}}}", "embedding_dim=80"]
    [(shown, refused)] = commands(1, [*wide, "cluster.host_gb=16"], [*wide, "cluster.host_gb=1"])
    # Two cross layers of 8,000 x 8,000, and the MLP.
    assert "dense weights: 492.3 MiB on each rank, and 1.9 GiB with" in shown[1]
    assert refused[0] == 2 and "embedding_dim=80: the dense weights" in refused[2]
