"""Two gloo processes, which meet through a file and talk on loopback."""

import json
import re
import signal
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr import launcher
from ldr.cli import main
from ldr.fitted.final_pass import solve
from ldr.likelihoods import LIKELIHOODS
from ldr.training import cluster, step
from ldr.training.validation import held_out
from tests.outcomes import SETTINGS, simulate
from tests.processes import Child, signalled
from tests.support import log_loss, table, trainer

FRAME = table(7, 12).drop([0, 1, 2, 13]).replace("test", "val")
ODD = FRAME[FRAME["split"] == "val"].assign(split="test")
ROWS = pd.concat([FRAME, ODD], ignore_index=True)
TRAIN = ["train", "data.path=rows.csv", "out=run", "data.batch_rows=20", "trainer.max_steps=60"]
TRAIN += ["hyperposterior.chains=1", "hyperposterior.draws=3", "trainer.accelerator=cpu"]


def meeting(name):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {launcher.RENDEZVOUS: f"file://{Path(name).resolve()}", "GLOO_SOCKET_IFNAME": loopback}


def torchrun(rank):
    own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"TORCHELASTIC_RUN_ID": "test"}
    return own | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2") | meeting("torchrun")


def srun(rank):
    """One process on each of two machines."""
    values = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS_PER_NODE": 1}
    values |= dict.fromkeys(("NTASKS", "NNODES", "STEP_NUM_TASKS", "STEP_NUM_NODES"), 2)
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | meeting("srun")


def data():
    return ldr.TaskDataModule(ROWS, batch_rows=20)


def as_a_library():
    place, moves, tasks = launcher.topology(), [], []
    advance, log_posterior = step.advance, step.log_posterior
    step.advance = lambda *given: moves.append((given[0], given[3])) or advance(*given)
    step.log_posterior = lambda *given: tasks.append(given[2].tasks) or log_posterior(*given)
    module = ldr.LDRModule(hidden=4, features=2, draws=4, chains=2)
    fitter = trainer(20, val_check_interval=20, **cluster.trainer_settings(place, "cpu"))
    fitter.fit(module, data())
    found = {"moves": moves, "tasks": tasks, "val": fitter.callback_metrics["val/log_loss"]}
    module.fitted.save(f"model-{place.rank}")
    fitter.save_checkpoint("last.ckpt")
    found["test"] = fitter.test(module, data(), verbose=False)[0]["test/log_loss"]
    found["predictions"] = pd.concat(fitter.predict(module, data()))
    torch.save(found, f"found-{place.rank}")


def test_two_ranks_do_the_work_of_one_between_them():
    for child in [Child(as_a_library, variables=torchrun(rank)) for rank in range(2)]:
        status, printed = child.ended()
        assert status == 0, printed
    first, second = (torch.load(f"found-{rank}", weights_only=False) for rank in range(2))
    module, alone = ldr.LDRModule.load_from_checkpoint("last.ckpt"), data()
    # The chains, their momenta and their gradients, to the last bit.
    torch.testing.assert_close(first["moves"], second["moves"], atol=0, rtol=0)

    assert alone.stream.per_pass == 4
    assert sorted(torch.cat(first["tasks"][:2] + second["tasks"][:2])) == list(range(7))
    learner = step.Learner(module.prior, None)
    for number, (state, gradient) in enumerate(first["moves"]):
        batches = (alone.stream.batch(2 * number + rank) for rank in range(2))
        both = sum(step.log_posterior(learner, state.position, batch)[1] for batch in batches)
        torch.testing.assert_close(gradient, both / 2)

    model = ldr.load("model-0")
    assert (
        Path("model-0/model/model.json").read_text() == Path("model-1/model/model.json").read_text()
    )
    heads = solve(model.network, model.weights, alone.dataset.train).packed
    torch.testing.assert_close(model.heads.chunks[0](), heads)

    answers = pd.concat([first["predictions"], second["predictions"]]).sort_index()
    pd.testing.assert_frame_equal(answers, model.predict(ROWS), check_index_type=False)
    assert len(ODD) % 2 and first["test"] == pytest.approx(log_loss(model, ROWS))
    (batch,) = held_out(alone.dataset, "val")
    scores, _ = batch.scores(
        module.prior.network, module.prior.weights(module.position), learner.context
    )
    assert first["val"].item() == second["val"].item() == pytest.approx(scores["log_loss"], 1e-5)


@pytest.mark.slow
def test_under_slurm_one_ranks_signal_saves_the_run_and_trainer_devices_finishes_it(capfd):
    ROWS.to_csv("rows.csv", index=False)
    stops = [(None, None), (20, signal.SIGTERM)]
    children = [Child(signalled, TRAIN, *stops[rank], variables=srun(rank)) for rank in range(2)]
    (status, printed), (other, _) = (child.ended() for child in children)
    assert status == other == 143 and re.search(r"Step 2\d of 60 is saved", printed)

    assert main([*TRAIN, "resume=true"]) == 2
    assert "the number of processes is 1, and was 2" in capfd.readouterr().err
    assert main([*TRAIN, "resume=true", "trainer.devices=2"]) == 0
    printed = capfd.readouterr().out
    assert printed.count("Resuming") == 1 and "cpu x 2" in printed
    metrics, model = json.loads(Path("run/metrics.json").read_text()), ldr.load("run")
    assert metrics["rows"] == len(ODD) and metrics["log_loss"] == pytest.approx(
        log_loss(model, ROWS)
    )
    assert np.all(model.tasks["evidence"] < 0) and model.heads.draws == 3


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("from ldr import LDRError; raise LDRError('no luck')", "^no luck$"),
        ("os.kill(os.getpid(), 9)", "was killed"),
    ],
    ids=["error", "kill"],
)
def test_one_ranks_failure_ends_the_others_and_is_told_once(second, message):
    script = f"import os, time\nif os.environ['RANK'] == '0': time.sleep(600)\n{second}"
    with pytest.raises(ldr.LDRError, match=message):
        launcher.launch(partial(exec, script, {}), 2)


def outcome(name):
    frame, _ = simulate(name, np.random.default_rng(0), tasks=5, rows=8, test_rows=3, inputs=1)
    settings = {"likelihood": name, "weight": "w", "batch_rows": 20, **SETTINGS.get(name, {})}
    return ldr.TaskDataModule(frame.assign(w=1 + frame.index % 2), **settings)


def under_every_likelihood():
    place = launcher.topology()
    for name in LIKELIHOODS:
        module = ldr.LDRModule(hidden=3, features=2, draws=2, chains=1)
        trainer(6, **cluster.trainer_settings(place, "cpu")).fit(module, outcome(name))
        module.fitted.save(f"{name}-{place.rank}")


def test_two_ranks_end_with_one_model_under_every_likelihood():
    for child in [Child(under_every_likelihood, variables=torchrun(rank)) for rank in range(2)]:
        status, printed = child.ended()
        assert status == 0, printed
    for name in LIKELIHOODS:
        first, second = (Path(f"{name}-{rank}/model/model.json").read_text() for rank in range(2))
        model = ldr.load(f"{name}-0")
        alone = solve(model.network, model.weights, outcome(name).dataset.train).packed
        assert first == second
        torch.testing.assert_close(model.heads.chunks[0](), alone, atol=1e-3, rtol=1e-3)


class WithSGD(ldr.LDRModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def point_estimates(using):
    """The tanh network and a backbone, each under our optimiser and another."""
    found = []
    for kind, custom in product((ldr.LDRModule, WithSGD), (False, True)):
        torch.manual_seed(0)
        backbone = torch.nn.Linear(5, 2) if custom else None
        module = kind(backbone=backbone, hyperposterior="point", chains=2)
        trainer(6, **using()).fit(module, data())
        found.append(module.fitted.weights)
    return found


def point_estimates_on_a_rank():
    place = launcher.topology()
    settings = partial(cluster.trainer_settings, place, "cpu")
    torch.save(point_estimates(settings), f"points-{place.rank}")
    own = [
        torch.utils.data.TensorDataset(
            torch.randn(4 + place.rank, 2), torch.arange(4 + place.rank) % 2
        )
    ]
    with pytest.raises(ldr.LDRError, match="every process all of the data"):
        trainer(1, **settings()).fit(ldr.LDRModule(), own)


def test_two_ranks_find_the_point_estimate_of_two_accumulated_batches():
    for child in [Child(point_estimates_on_a_rank, variables=torchrun(rank)) for rank in range(2)]:
        status, printed = child.ended()
        assert status == 0, printed
    first, second = (torch.load(f"points-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    alone = point_estimates(lambda: {"accumulate_grad_batches": 2})
    torch.testing.assert_close(first, alone, atol=1e-4, rtol=0)
