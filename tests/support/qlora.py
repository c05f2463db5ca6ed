"""QLoRA in two processes under FSDP2, compared with one process that has the whole batch."""

import copy
import warnings

import peft
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gemmsmith.torch as gt
from support.checkpoints import IDS, tiny

RANKS = 2


def losses(model, ids):
    optimizer, found = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1), []
    for _ in range(3):
        found.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()


def check(rank, name, settings, shards_codes, dtype=None):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    alone = peft.get_peft_model(gt.convert(tiny(name), **settings), config).train()
    model = gt.make_shardable(copy.deepcopy(alone)) if shards_codes else copy.deepcopy(alone)
    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    found, expected = losses(model, IDS[rank : rank + 1]), losses(alone, IDS)
    distributed.all_reduce(found)
    torch.testing.assert_close(found / RANKS, expected, rtol=0.03 if dtype else 1e-4, atol=0)
    assert expected[-1] < 0.98 * expected[0]
    codes = model.base_model.model.model.layers[0].self_attn.k_proj.matrix.codes
    assert len(codes.to_local() if shards_codes else codes) == (32 if shards_codes else 64)
    if rank == 0:
        print("trained", flush=True)


def run(rank, store):
    warnings.simplefilter("ignore")
    gt.choice.simulated_architecture = gt.fusion.plans.simulated_architecture = lambda: "sm_90"  # so it fuses
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    check(rank, "llama", {"format": "nf4"}, shards_codes=False)
    check(rank, "llama", {"bits": 4}, shards_codes=True, dtype=torch.bfloat16)
    check(rank, "mixtral", {"format": "int4"}, shards_codes=True)
    distributed.destroy_process_group()


def main(store):
    torch.multiprocessing.start_processes(run, (store,), RANKS, start_method="fork")
