"""Time kernels on a GPU, and fit the cost models' rates to them. Both steps need PyTorch.

    python tools/calibrate.py measure timings.jsonl    # on the GPU
    python tools/calibrate.py fit timings.jsonl H200   # anywhere. It writes backends/rates/H200.toml.

The shapes are random, so that the benchmark's own stay a test of the models.
"""

import copy
import json
import multiprocessing
import os
import random
import re
import statistics
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from calibration import coded, fitting, general, grouped, hopper, products
from calibration.stopwatch import Stopwatch

import gemmsmith as gs
from gemmsmith.backends import cuda, rates
from gemmsmith.backends.device import Device

app = typer.Typer(add_completion=False)

MODELS = {"hopper": hopper, "coded": coded, "general": general, "grouped": grouped}
# For each model, the module that has its `Product`, `operands`, `multiply` and `peer`
KINDS = {"hopper": products, "coded": coded, "general": products, "grouped": grouped}


def prepared(watch, model, corner, device, rng):
    """Return a function that times the product's candidates, and returns a line of the timings' file."""
    tried, expected_us = MODELS[model].worth_timing(corner, device, rng)
    kind = KINDS[model]
    functions = [kind.peer, *(partial(kind.multiply, params=x) for x in tried)]
    run = watch.prepare(
        partial(kind.operands, corner), functions, expected_us, rng, under_load=model == "grouped"
    )

    def line():
        peer, *ours = run()
        timed = [(x.pinned(), us) for x, us in zip(tried, ours, strict=True)]
        return json.dumps(
            {"model": model, "device": asdict(device), "corner": corner, "peer": peer, "timed": timed}
        )

    return line


def measure_until(deadline, models, seed, gpu_lock, path):
    """Several processes do this. They compile and capture side by side, and take turns at the GPU."""
    rng, device = random.Random(seed), cuda.gpu(0).device
    models = models or [x for x in MODELS if x == "general" or device.architecture == "sm_90"]
    with gpu_lock:
        watch = Stopwatch()
    while time.time() < deadline:
        model = rng.choice(models)
        line = prepared(watch, model, MODELS[model].draw(rng), device, rng)
        with gpu_lock, path.open("a") as file:
            if time.time() < deadline:
                print(line(), file=file)


@app.command()
def measure(
    timings: Path,
    model: Annotated[
        list[str] | None, typer.Option(help=f"{' or '.join(MODELS)}. The default is all.")
    ] = None,
    seconds: float = 240,
    seed: int = 1,
    processes: int = os.cpu_count() or 1,
):
    """Append to TIMINGS, with a line for each product."""
    if unknown := set(model or ()) - MODELS.keys():
        raise typer.BadParameter(f"a model is {' or '.join(MODELS)}, not {min(unknown)!r}")
    context = multiprocessing.get_context("fork")  # nothing has touched the GPU yet
    shared = partial(measure_until, time.time() + seconds, model, gpu_lock=context.Lock(), path=timings)
    workers = [context.Process(target=shared, args=(1000 * seed + i,)) for i in range(processes)]
    for step in (context.Process.start, context.Process.join):
        for worker in workers:
            step(worker)
    if any(x.exitcode for x in workers):
        raise typer.Exit(1)


def device_of(line):
    return Device(**line["device"] | {"clusters": tuple(line["device"]["clusters"])})


def counted(line):
    """Return the work and the time of each kernel that was timed for a product."""
    product = KINDS[line["model"]].Product(*line["corner"])
    count = partial(MODELS[line["model"]].counted, product, device_of(line))
    return [(count(gs.Params(**params)), statistics.mean(us)) for params, us in line["timed"]]


def as_text(card_rates, architecture):
    """Return the H200's file, which has every rate and its comment, with a card's values."""
    head, *tables = re.split(r"(?m)^(?=\[)", (rates.FOLDER / "H200.toml").read_text())
    for i, table in enumerate(tables):
        for name, rate in vars(getattr(card_rates, table[1 : table.index("]")])).items():
            if (old := re.search(rf"(?m)^{name} = (\S+)", tables[i])) and float(old[1]) != rate:
                tables[i] = f"{tables[i][: old.start(1)]}{rate:.3g}{tables[i][old.end(1) :]}"
    return head.replace('"sm_90"', f'"{architecture}"') + "".join(tables)


@app.command()
def fit(timings: Path, card: str):
    """Fit the rates, starting from those that the GPU has now. CARD is a part of the GPU's name."""
    lines = [json.loads(x) for x in timings.read_text().splitlines()]
    if not lines:
        raise typer.BadParameter(f"{timings} has no timings. Measure for longer.")
    device = device_of(lines[0])
    if card not in device.name:
        raise typer.BadParameter(
            f"CARD must be a part of the GPU's name, {device.name!r}, and {card!r} isn't"
        )
    found = copy.copy(device.rates)
    for name, model in MODELS.items():
        if own := [x for x in lines if x["model"] == name]:
            measured, peers_us = list(map(counted, own)), [statistics.mean(x["peer"]) for x in own]
            vars(found).update(vars(fitting.fitted(measured, peers_us, found, model.TABLES)))
            print(f"{name}: {fitting.summary(measured, found)}")
    (rates.FOLDER / f"{card}.toml").write_text(as_text(found, device.architecture))


if __name__ == "__main__":
    app()
