"""From a sampling command's flags to a loaded lab."""

from ggl.lab.options import SamplingOptions
from ggl.lab.sampling import Lab
from ggl.priors.loading import PriorFiles
from ggl.runtime import devices


def open_lab(options: SamplingOptions) -> Lab:
    device = devices.pick_device(options.device)
    devices.keep_freed_memory()
    files = PriorFiles(options.prior)
    files.check_prompt(options.prompt)
    dtype = devices.pick_dtype(device, options.precision)
    prior = files.load(device, dtype, embeddings=options.embeddings)
    return Lab(
        prior, options.steps, options.guidance, options.eta, options.seed, options.micro_batch
    )
