import pytest

from recsys.optim import EnsembleRowwiseAdagrad, backlog
from tests.support.lookups import ALL_BACKENDS, make_lookup, train_beside_oracle

pytestmark = pytest.mark.quick

# This folder's other tests also run on a GPU machine that has little more than torch.
given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")


@st.composite
def ensembles(draw):
    mode = draw(st.sampled_from(["scaling", "nesterov", "ema"]))
    reset = draw(st.sampled_from(["warmup", "periodic", "both"]))
    return EnsembleRowwiseAdagrad(
        step_mode=mode,
        ema_reset=reset,
        step_ema=draw(st.integers(1, 5)),
        step_swap=draw(st.integers(1, 6)),
        step_start=draw(st.integers(reset != "warmup", 8)),
        step_ema_coef=draw(st.floats(-0.8 if mode == "nesterov" else 0, 0.9)),
        ema_init=draw(st.sampled_from(["weights", "zeros"])),
    )


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
@given(rule=ensembles(), events_per_sweep=st.sampled_from([1, 4, 4096]), pooled=st.booleans())
def test_lazy_catching_up_equals_sweeping_the_table(where, rule, events_per_sweep, pooled):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backlog, "EVENTS_PER_SWEEP", events_per_sweep)
        lookup = make_lookup(where, [(30, 8)], pooled=pooled, optimizer=rule)
        train_beside_oracle(lookup, steps=16, batch_size=2)
