"""From a sampling command's flags to a loaded lab."""

from ggl import hardware
from ggl.lab.options import SamplingOptions
from ggl.lab.sampling import Lab
from ggl.prior import PriorFiles


def open_lab(options: SamplingOptions) -> Lab:
    device = hardware.pick_device(options.device)
    hardware.keep_freed_memory()
    files = PriorFiles(options.prior)
    files.check_prompt(options.prompt)
    dtype = hardware.pick_dtype(device, options.precision)
    prior = files.load(device, dtype, embeddings=options.embeddings)
    return Lab(
        prior, options.steps, options.guidance, options.eta, options.seed, options.micro_batch
    )
