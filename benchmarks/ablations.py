"""Change one thing in the restore recipe at a time, and score it on validation images.

python benchmarks/ablations.py TRAIN_DATA [--only VARIANT ...] [FLAGS OF train-sft]
"""

import argparse
import tempfile

from ggl.cli.flags import read_config
from ggl.config import SAMPLE_CLASSIFIER, SftConfig
from ggl.runtime.runs import read_metrics
from ggl.training.train import train

REFERENCE = f"""--classifier {SAMPLE_CLASSIFIER} --degrade all --epochs 0.15 --feature-weight 1
    --validation-size 1000 --validations 1 --policy always"""
VARIANTS = {
    "reference": "",
    "no-feature-loss": "--feature-weight 0",
    "more-feature-loss": "--feature-weight 4",
    "no-tone": "--no-tone",
    "rank-4": "--rank 4",
    "attention-only": "--targets attention",
    "batch-8": "--batch 8",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments, others = parser.parse_known_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            flags = [*REFERENCE.split(), *others, *VARIANTS[name].split()]
            config = read_config(SftConfig, [*flags, "--data", arguments.data, "--out", folder])
            last = read_metrics(train(config))[-1]
        print(f"RESULT {name}: {last['validation_accuracy']:.1f}%, {last['validation_loss']:.3f}")
