import torch

from recsys import comm
from recsys.errors import UserError
from tests.ranks import run_ranks


def _fail_on_last_rank():
    if comm.rank() == comm.world_size() - 1:
        raise UserError("no such file")


def _exercise():
    x = torch.full((2,), comm.rank() + 1.0, requires_grad=True)
    gathered = comm.gather_rows(x)
    (gathered * torch.arange(6)).sum().backward()
    try:
        comm.together(_fail_on_last_rank)
    except UserError as error:
        message = str(error)
    uneven = [piece.tolist() for piece in comm.gather_uneven(torch.arange(comm.rank()))]
    total = comm.sum_over_ranks(x).tolist()
    return x.grad.tolist(), (
        gathered.tolist(),
        total,
        uneven,
        message,
        comm.on_rank_zero(comm.rank),
    )


def test_collectives_agree_on_three_ranks():
    grads, shared = zip(*run_ranks(3, _exercise), strict=True)
    assert grads == ([0, 3], [6, 9], [12, 15])
    assert shared == (([1, 1, 2, 2, 3, 3], [6, 6], [[], [0], [0, 1]], "no such file", 0),) * 3
