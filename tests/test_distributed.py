"""Two processes under torchrun do what one does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import words
from safetensors.torch import load_file
from tiny import assert_close

# One launch serves every command, since starting the processes is most of the cost.
SCRIPT = """
import json, sys
from contextlib import nullcontext
from ggl import cli
from ggl.runtime import distributed

with distributed.joined():
    distributed.joined = nullcontext
    assert not any(cli.main(command) for command in json.loads(sys.argv[1]))
"""


def commands(small, colours, out):
    small += " --batch 5 --updates 2 --validations 1 --degrade all"
    return [
        f"train-sft {small} --out {out}/sft",
        f"train-rl {small} --out {out}/rl",
        f"train-rl {small} --recipe paper --steps 5 --out {out}/paper",
        f"train-rl {small} --ppo-epochs 2 --clip 0.2 --out {out}/replayed",
        f"evaluate one/sft one/rl --precision fp32 --limit 17 --out {out}/table",
        f"train-prior --data {colours} --width 4 --batch 4 --updates 2 --out {out}/prior",
    ]


def test_two_processes_match_one(ggl, small, colours, rows, metrics):
    for command in commands(small, colours, "one"):
        ggl(command)
    Path("many.py").write_text(SCRIPT)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    jobs = json.dumps([words([command]) for command in commands(small, colours, "two")])
    launch = [sys.executable, *torchrun.split(), "many.py", jobs]
    subprocess.run(launch, check=True, timeout=600, env=os.environ | {"OMP_NUM_THREADS": "1"})

    for run in ("sft", "rl", "paper", "replayed"):
        saved = [load_file(f"{out}/{run}/checkpoint.safetensors") for out in ("one", "two")]
        names = [name for name in saved[0] if name.startswith("exp_avg/")]  # the gradients' mean
        assert_close(*(torch.cat([each[n].flatten() for n in names]) for each in saved), 1e-3)
        for key in ("queries", "validation_accuracy", "reward", "loss"):
            expected = metrics(f"one/{run}", key)
            assert metrics(f"two/{run}", key) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    tables = [rows(f"{out}/table") for out in ("one", "two")]
    for row in (row for table in tables for row in table.values()):
        del row["ms_per_image"]
    assert tables[0] == tables[1]
    assert Path("two/prior/prior.safetensors").exists()
