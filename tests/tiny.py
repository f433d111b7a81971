"""Tiny random models, saved in the real formats by the libraries that own them, and tiny data."""

import json
import string

import numpy as np
import torch
from PIL import Image

COLOURS = {"red": (190, 70, 70), "green": (70, 190, 70), "blue": (70, 70, 190)}
LETTERS = list(string.ascii_lowercase)
VOCABULARY = [*LETTERS, *(f"{c}</w>" for c in LETTERS), "<|startoftext|>", "<|endoftext|>"]
TEXT = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "bos_token_id": 0,  # wrong, as in the real configs
    "eos_token_id": 2,
    "hidden_act": "quick_gelu",
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
SD_SCHEDULER = {
    "_class_name": "PNDMScheduler",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "set_alpha_to_one": False,
    "steps_offset": 1,
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    write_json(path, {key: value for key, value in content.items() if key not in drop})


def shaken(model):
    """Norms start at one and biases at zero, which would hide a swapped name."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokenizer(folder):
    write_json(folder / "vocab.json", {token: i for i, token in enumerate(VOCABULARY)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    write_json(folder / "tokenizer_config.json", {"model_max_length": 77})


def preprocessor(folder):
    content = {"size": 16, "image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}
    write_json(folder / "preprocessor_config.json", content)


def stable_diffusion(folder):
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    vae = AutoencoderKL(
        block_out_channels=(32, 32),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        layers_per_block=2,
    )
    # Latents as large as a trained VAE's, or the paper's noise would bury the image.
    vae.quant_conv.weight.data[:4] *= 30
    vae.post_quant_conv.weight.data /= 10
    shaken(unet).save_pretrained(folder / "unet")
    shaken(vae).save_pretrained(folder / "vae")
    edit_json(folder / "vae/config.json", drop=["scaling_factor"])
    shaken(CLIPTextModel(CLIPTextConfig(**TEXT))).save_pretrained(folder / "text_encoder")
    tokenizer(folder / "tokenizer")
    write_json(folder / "scheduler/scheduler_config.json", SD_SCHEDULER)
    return folder


def ddpm(folder):
    from diffusers import DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=16,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    shaken(unet).save_pretrained(folder)
    DDPMScheduler().save_pretrained(folder)
    return folder


def clip(folder):
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    spread = {"initializer_factor": 4.0}  # or every prompt would get nearly the same embedding
    config = CLIPConfig(text_config=TEXT | spread, vision_config=VISION, projection_dim=16)
    shaken(CLIPModel(config)).save_pretrained(folder)
    tokenizer(folder)
    preprocessor(folder)
    return folder


def siglip(folder):
    import sentencepiece
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, SiglipTokenizer

    torch.manual_seed(0)
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LETTERS), model_writer=file, model_type="char", minloglevel=2
        )
    SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    model = shaken(SiglipModel(SiglipConfig(text_config=TEXT, vision_config=VISION)))
    model.logit_scale.data.fill_(3)
    model.logit_bias.data.fill_(-5)
    model.save_pretrained(folder)
    SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def vit(folder):
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    labels = dict(enumerate(["grey", "red, crimson", "green", "blue"]))
    config = ViTConfig(**VISION, id2label=labels, initializer_range=0.2)
    ViTForImageClassification(config).save_pretrained(folder)
    preprocessor(folder)
    return folder


def timm_resnet(folder):
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    shape = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": shape}
    write_json(folder / "config.json", config)
    model = shaken(timm.create_model("test_resnet"))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def open_clip_model(folder):
    import open_clip
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1},
        "text_cfg": {"width": 16, "heads": 1, "layers": 1},
    }
    shape = {"mean": [0.4] * 3, "std": [0.3] * 3}
    write_json(folder / "open_clip_config.json", {"model_cfg": config, "preprocess_cfg": shape})
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def pixels(colour=(128, 128, 128), seed=0, size=(16, 16)):
    noise = np.random.default_rng(seed).normal(0, 25, (*size, 3))
    return (np.array(colour) + noise).clip(0, 255).astype(np.uint8)


def picture(path, colour=(128, 128, 128), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(colour, seed)).save(path)
    return path


def class_folders(root, each=8, seed=0, classes=tuple(COLOURS)):
    for index, name in enumerate(classes):
        for number in range(each):
            colour = COLOURS.get(name, (128, 128, 128))
            picture(root / name / f"{number}.png", colour, [seed, index, number])
    return root


def cod10k(root, each=6):
    for split in ("Train", "Test"):
        for index, (name, colour) in enumerate(
            zip(["Crab", "BatFish", "Owl"], COLOURS.values(), strict=True)
        ):
            for number in range(each):
                file = f"COD10K-CAM-1-Aquatic-{index}-{name}-{len(split)}{number}"
                picture(root / split / "Image" / f"{file}.jpg", colour, [len(split), index, number])
                picture(root / split / "GT_Object" / f"{file}.png")
        picture(root / split / "Image/COD10K-NonCAM-5-Background-1-Indoor-3099.jpg")
        picture(root / split / "Image/COD10K-NonCAM-4-Terrestial-2035.jpg")
    return root


def assert_close(ours, reference, tolerance=1e-4):
    """The largest error, relative to the largest value."""
    assert ours.shape == reference.shape
    assert reference.abs().max() > 0
    assert (ours - reference).abs().max() <= tolerance * reference.abs().max()


def read(path):
    return torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 255
