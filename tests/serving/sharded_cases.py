"""What each rank runs for test_sharding.py. Every case is compared with plain PyTorch on whole tensors."""

import datetime
import itertools
import multiprocessing
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmsmith as gs
import gemmsmith.torch

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def whole(mesh, *shape, dtype=torch.float32):
    """Small integers, the same on every rank."""
    return torch.randint(-2, 3, shape).to(mesh.device_type, dtype)


def placed(x, mesh, placements):
    """None leaves it a plain tensor."""
    if placements is None:
        return x.clone()
    placements = placements if isinstance(placements, tuple) else (placements,)
    even = distribute_tensor(x, mesh, [R if p == P else p for p in placements], src_data_rank=None)
    local = even.to_local().clone()
    for dim in (i for i, p in enumerate(placements) if p == P):  # terms of both signs
        local = local * mesh.size(dim) if mesh.get_local_rank(dim) == 0 else -local
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def same(got, expected):
    got = got.full_tensor() if isinstance(got, DTensor) else got
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def compare(mesh, ours, theirs, shapes, placements, *, gradients=False):
    values = [whole(mesh, *shape).requires_grad_(gradients) for shape in shapes]
    given = [
        placed(x.detach(), mesh, p).requires_grad_(gradients) for x, p in zip(values, placements, strict=True)
    ]
    got, expected = ours(*given), theirs(*values)
    same(got, expected)
    if gradients:
        weights = whole(mesh, *expected.shape)
        (got.full_tensor() * weights).sum().backward()
        (expected * weights).sum().backward()
        for x, value in zip(given, values, strict=True):
            same(x.grad, value.grad)
            if isinstance(x, DTensor):
                assert x.grad.placements == tuple(R if p == P else p for p in x.placements)
    return got


def fused(a, b, c):
    return gs.matmul(a, b, epilogue=lambda acc: gs.relu(acc + c))


def unfused(a, b, c):
    return torch.relu(a @ b + c)


def plain_and_then_non_linear(line, square):
    shapes = (8, 12), (12, 8)
    assert compare(line, gs.matmul, torch.matmul, shapes, (S1, S0)).placements == (P,)
    assert compare(line, fused, unfused, (*shapes, (8,)), (S1, S0, None)).placements == (R,)


def every_placement(line, square):
    for i, (a, b) in enumerate(itertools.product((R, S0, S1, P, None), repeat=2)):
        compare(
            line, fused, unfused, ((5, 9), (9, 6), (6,)), (a, b, (S0, R, P)[i % 3])
        )  # some parts are empty


def work_stays_where_the_shards_are(line, square):
    for placements, expected in ((S0, R), S0), ((R, S1), S1), ((R, R), R):
        assert compare(line, gs.matmul, torch.matmul, ((5, 9), (9, 6)), placements).placements == (expected,)


def batches_and_vectors(line, square):
    for shapes, placements in (
        (((6, 3, 5), (6, 5, 2), (6, 1, 1)), (S0, S0, None)),
        (((2, 6, 5), (1, 5, 4), (4,)), (S1, S0, R)),
        (((9,), (9, 6), (6,)), (S0, R, S0)),
        (((2, 5, 9), (9,), (5,)), (S1, None, None)),
        (((9,), (9,), ()), (S0, S0, None)),
    ):
        compare(line, fused, unfused, shapes, placements)


def two_dimensions(line, square):
    for a, b in ((S0, S1), (R, S0)), ((S0, R), (R, S1)), ((S1, S1), (S0, S0)), ((S0, P), (S1, S1)):
        compare(square, fused, unfused, ((5, 7), (7, 3), (5, 3)), (a, b, (S1, R)))


def only_linear_epilogues_stay_partial(line, square):
    for function, expected in (
        (lambda acc, c: -acc * c / 2, P),
        (lambda acc, c: acc * c + 1, R),
        (lambda acc, c: acc * acc * c, R),
    ):
        ours = lambda a, b, c, f=function: gs.matmul(a, b, epilogue=lambda acc: f(acc, c))  # noqa: E731
        theirs = lambda a, b, c, f=function: f(a @ b, c)  # noqa: E731
        assert compare(line, ours, theirs, ((4, 8), (8, 4), (4,)), (S1, S0, S0)).placements == (expected,)


def sums_meet_unrounded(line, square):
    a = torch.tensor([[256, 1, -256, 0, 0, 0, 0, 0]], dtype=torch.bfloat16, device=line.device_type)
    b = torch.ones(8, 2, dtype=a.dtype, device=a.device)
    same(gs.matmul(placed(a, line, S1), b, epilogue=gs.relu), b[:1])
    a = torch.full((2, 8), 100, dtype=torch.int8, device=a.device)
    got = gs.matmul(placed(a, line, S1), a.T)
    same(got, torch.full((2, 2), 80_000, dtype=torch.int32, device=a.device))


def tuples_and_semirings(line, square):
    def ours(x, g, u, bias):
        return gs.linear(x, (g, u), (bias, bias), epilogue=lambda g, u: (g, gs.relu(g) * u))[1]

    def theirs(x, g, u, bias):
        return torch.relu(x @ g.T + bias) * (x @ u.T + bias)

    for placements in (R, S0, S0, S0), (S1, S1, R, None):
        compare(line, ours, theirs, ((3, 9), (6, 9), (6, 9), (6,)), placements)
    shortest = lambda a, b: gs.matmul(a, b, operator=gs.MIN_PLUS)  # noqa: E731
    compare(line, shortest, lambda a, b: (a[:, :, None] + b).amin(1), ((3, 9), (9, 6)), (S1, S0))


def positions_are_global(line, square):
    def ours(a, b, scale):
        return gs.matmul(
            a,
            b,
            transform_a=lambda x: x * scale + gs.column(),
            transform_b=lambda x: gs.where(gs.row() > gs.column(), x, 0),
            epilogue=lambda acc: acc + 100 * gs.row() + gs.column(),
        )

    def theirs(a, b, scale):
        count = torch.arange(9, device=a.device)
        return (a * scale + count) @ b.tril(-1) + 100 * count[:7, None] + count[:6]

    for a, b in ((S0, S0), (R, R)), ((S1, R), (S0, S1)), ((S0, S1), (R, S0)):
        compare(square, ours, theirs, ((7, 9), (9, 6), (9,)), (a, b, None))


def out_in_any_placement(line, square):
    a, b, c = whole(line, 5, 9), whole(line, 9, 6), whole(line, 5, 6)
    for of_a, of_c in (S0, S0), (S1, R), (S1, S1), (S0, None):
        out = placed(c, line, of_c)
        version = out._version
        assert gs.gemm(placed(a, line, of_a), b, out, alpha=2, out=out) is out
        same(out, 2 * a @ b + c)
        assert out._version > version


def gradients(line, square):
    shapes = (5, 9), (9, 6), (6,)
    for placements in (S0, R, R), (R, S1, None), (S1, S0, S0), (P, S1, R), (None, S0, R):
        compare(line, fused, unfused, shapes, placements, gradients=True)
    compare(square, fused, unfused, shapes, ((S0, S1), (R, S0), (R, R)), gradients=True)
    scaled = lambda a, b, c: gs.matmul(a, b, epilogue=lambda acc: acc * c)  # noqa: E731
    compare(line, scaled, lambda a, b, c: a @ b * c, shapes, (S1, S0, R), gradients=True)
    in_order = lambda a, b, c: gs.linear(a, b.T, c, batch_invariant=True)  # noqa: E731
    compare(square, in_order, lambda a, b, c: a @ b + c, shapes, ((S1, S0), (S0, R), None), gradients=True)


def parallel_layers(line, square):
    device = line.device_type
    theirs = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 4)).to(device)
    linear = gemmsmith.torch.Linear
    ours = nn.Sequential(linear(8, 16, epilogue=gs.relu), nn.Identity(), linear(16, 8), linear(8, 4)).to(
        device
    )
    ours.load_state_dict(theirs.state_dict())
    parallelize_module(ours, line, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = whole(line, 3, 5, 8).requires_grad_()
    found = []
    for model in ours, theirs:
        y = model(x)
        each = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        found.append([y + 0, *(g.full_tensor() if isinstance(g, DTensor) else g + 0 for g in each)])
    torch.testing.assert_close(*found)


def kernels_run(line, square):
    a, b = (whole(line, *shape, dtype=torch.bfloat16) for shape in ((8, 64), (64, 16)))
    with gs.simulate() as simulator:
        same(gs.matmul(placed(a, line, S1), placed(b, line, S0), epilogue=gs.relu), torch.relu(a @ b))
    assert len(simulator.launches) >= 2


def autocast_and_compile(line, square):
    a, b, c = whole(line, 4, 8), whole(line, 8, 4), whole(line, 4)
    given = placed(a, line, S1), placed(b, line, S0), c
    with torch.autocast(line.device_type, torch.bfloat16):
        same(fused(*given), unfused(a, b, c))
    same(torch.compile(fused, backend="eager", fullgraph=True)(*given), unfused(a, b, c))
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for placements in ((S1, S0, R), (R, S1, S0), (S0, R, None)):
        compare(line, compiled, unfused, ((4, 8), (8, 4), (4,)), placements, gradients=True)
    compiled = torch.compile(lambda a, b: gs.matmul(a, b), backend="aot_eager", fullgraph=True)
    assert compare(line, compiled, torch.matmul, ((4, 8), (8, 4)), (S1, S0), gradients=True).placements == (
        P,
    )


def complex_sums(line, square):
    a, b = (torch.complex(whole(line, 4, 4), whole(line, 4, 4)) for _ in range(2))
    got = gs.matmul(placed(a, line, S1), placed(b, line, S0), epilogue=lambda acc: acc * acc)
    same(got, (a @ b) * (a @ b))


def reductions(line, square):
    def reduced(y, c, r):
        return (y + c).sum(-1) * r + (y * y).sum(-1)

    def ours(a, b, c, r):
        return gs.matmul(a, b, epilogue=lambda acc: reduced(acc, c, r))

    shapes = (9, 12), (12, 7), (7,), (9,)
    for mesh, placements in [(line, (x, y, S0, R)) for x, y in itertools.product((R, S0, S1), repeat=2)] + [
        (square, ((S0, S1), (S1, S0), (R, S0), (S0, R)))
    ]:
        compare(mesh, ours, lambda a, b, c, r: reduced(a @ b, c, r), shapes, placements, gradients=True)
    a, b = whole(line, 9, 12), whole(line, 12, 7)
    y, best, most = gs.matmul(
        placed(a, line, R), placed(b, line, S1), epilogue=lambda y: (y, y.argmax(0), y.amax(0, keepdim=True))
    )
    assert (y.placements, best.placements, most.placements) == ((S1,), (S0,), (S1,))
    same(best, (a @ b).argmax(0))
    same(most, (a @ b).amax(0, keepdim=True))


def cross_entropy(line, square):
    values, target = [whole(line, *x).requires_grad_() for x in ((9, 12), (7, 12))], whole(line, 9).long() + 2
    expected = nn.functional.cross_entropy(values[0] @ values[1].T, target)
    for placements in (S0, R), (R, S0):
        given = [
            placed(x.detach(), line, p).requires_grad_() for x, p in zip(values, placements, strict=True)
        ]
        loss = gs.linear_cross_entropy(*given, placed(target, line, placements[0])).full_tensor()
        torch.testing.assert_close(
            [loss, *(x.full_tensor() for x in torch.autograd.grad(loss, given))],
            [expected, *torch.autograd.grad(expected, values, retain_graph=True)],
        )


def refusals(line, square):
    x = whole(line, 4, 4)
    a = placed(x, line, S0)
    with pytest.raises(ValueError, match="on one mesh"):
        gs.matmul(a, placed(x, square, (R, R)))
    with pytest.raises(ValueError, match=r"a of shape \(4, 4\) has K=4, and b of shape \(3, 4\)"):
        gs.matmul(a, x[:3])
    with pytest.raises(ValueError, match="out can't be Partial"):
        gs.matmul(a, a, out=placed(x, line, P))
    with pytest.raises(ValueError, match="batch_invariant=True takes no Partial"):
        gs.matmul(placed(x, line, P), a, batch_invariant=True)
    with pytest.raises(TypeError, match="not with a Codebook"):
        gs.linear(a, gs.quantize(x))


def run(rank, ranks, device, store, names):
    torch.set_num_threads(1)
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=25)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    numbers = torch.arange(ranks)
    meshes = DeviceMesh(device, numbers), DeviceMesh(device, numbers.view(min(ranks, 2), -1))
    for name in names:
        torch.manual_seed(0)
        try:
            globals()[name](*meshes)
        except Exception:  # the ranks may no longer be in step
            sys.exit(f"{name}, on rank {rank}:\n{traceback.format_exc()}")
        if rank == 0:
            print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(ranks, device, store, names):
    """The others are forked, so that PyTorch is imported once."""
    context = multiprocessing.get_context("fork")
    for rank in range(1, ranks):
        context.Process(target=run, args=(rank, ranks, device, store, names), daemon=True).start()
    others = multiprocessing.active_children()
    run(0, ranks, device, store, names)
    for process in others:
        process.join()
        assert process.exitcode == 0
