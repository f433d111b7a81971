"""Priors and LoRAs as other tools save them."""

import json
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close

import ggl as library
from ggl import UserError
from ggl.glasses.file import read_glasses
from ggl.nets import single_file
from ggl.nets.config import UNetConfig, VAEConfig
from ggl.nets.unet import UNet
from ggl.nets.vae import VAE
from ggl.priors import lora
from ggl.priors.loading import PriorFiles

WEIGHTS = "diffusion_pytorch_model.safetensors"
X, CONTEXT = torch.randn(1, 4, 8, 8), torch.randn(1, 5, 32)


def outputs(name):
    prior = library.load_prior(name, "cpu", torch.float32)
    context = prior.text(["", "a crab"], "cpu")
    x = prior.codec.encode(torch.linspace(0, 1, 1536).view(2, 3, 16, 16))
    return prior.codec.decode(prior.unet(x, 301, context))


@pytest.fixture
def copy(sd):
    return shutil.copytree(sd, Path("copy"))


def test_the_fp16_variant(sd, copy):
    for path in list(copy.glob("*/*.safetensors")):
        save_file(
            {k: v.half() for k, v in load_file(path).items()}, path.with_suffix(".fp16.safetensors")
        )
        path.unlink()
    assert_close(outputs(copy), outputs(sd), 1e-2)


def test_old_attention_names(sd, copy):
    tensors = load_file(sd / "vae" / WEIGHTS)
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    save_file(tensors, copy / "vae" / WEIGHTS)
    assert torch.equal(outputs(copy), outputs(sd))


def original_unet_name(name):
    """A two-level UNet's tensor, as CompVis's code names it."""
    blocks = {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}
    blocks |= {"time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2"}
    blocks |= {"down_blocks.0.downsamplers.0.conv": "input_blocks.3.0.op"}
    blocks |= {"up_blocks.0.upsamplers.0": "output_blocks.2.1"}
    for i, part in enumerate(["resnets.0", "attentions.0", "resnets.1"]):
        blocks[f"mid_block.{part}"] = f"middle_block.{i}"
    for slot, kind in enumerate(["resnets", "attentions"]):
        for level, layer in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
            blocks[f"down_blocks.{level}.{kind}.{layer}"] = (
                f"input_blocks.{3 * level + layer + 1}.{slot}"
            )
            blocks[f"up_blocks.{level}.{kind}.{layer}"] = (
                f"output_blocks.{3 * level + layer}.{slot}"
            )
    if "resnets" in name:
        leaves = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
        leaves |= {
            "norm2": "out_layers.0",
            "conv2": "out_layers.3",
            "conv_shortcut": "skip_connection",
        }
        name = ".".join(leaves.get(part, part) for part in name.split("."))
    return next(new + name[len(old) :] for old, new in blocks.items() if name.startswith(old))


def original_vae_name(name):
    swaps = {"mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2"}
    swaps |= {"mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out"}
    swaps |= {".to_": ".", "conv_norm_out": "norm_out", "samplers.0": "sample", "resnets": "block"}
    swaps |= {"down_blocks": "down", "up_blocks.0": "up.1", "up_blocks.1": "up.0"}
    for old, new in swaps.items():
        name = name.replace(old, new)
    return name


def test_a_single_file_equals_the_folder(sd):
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    unet = load_file(sd / "unet" / WEIGHTS)
    tensors = {f"model.diffusion_model.{original_unet_name(k)}": v for k, v in unet.items()}
    config = json.loads((sd / "unet/config.json").read_text())
    converted = convert_ldm_unet_checkpoint(dict(tensors), config)  # diffusers reads it alike
    assert all(torch.equal(converted[name], unet[name]) for name in unet)
    for name, tensor in load_file(sd / "vae" / WEIGHTS).items():
        tensor = tensor[..., None, None] if tensor.ndim == 2 else tensor
        tensors[f"first_stage_model.{original_vae_name(name)}"] = tensor
    for name, tensor in load_file(sd / "text_encoder/model.safetensors").items():
        tensors[f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}"] = (
            tensor
        )
    save_file(tensors | {"model_ema.decay": torch.ones(())}, "sd.safetensors")
    shutil.copytree(sd / "tokenizer", "tokenizer")
    assert_close(outputs("sd.safetensors"), outputs(sd), 1e-5)


def listed(shared, name, rank=4):
    lines = (shared / f"formats/tensors/{name}.tsv").read_text().splitlines()[1:]
    shapes = {
        line.split("\t")[0]: json.loads(line.split("\t")[-1].replace("r", str(rank)))
        for line in lines
    }
    return {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def test_the_real_tensor_lists(shared, monkeypatch):
    files = PriorFiles(str(shared / "formats/sd15"))
    with torch.device("meta"):
        unet, vae = UNet(files.unet), VAE(files.vae)
    assert shapes(unet.state_dict()) == shapes(listed(shared, "diffusers_unet"))
    assert shapes(vae.state_dict()) == shapes(listed(shared, "diffusers_vae_new_names"))

    monkeypatch.setattr(
        single_file, "read_tensors", lambda _: (listed(shared, "single_file_emaonly"), {})
    )
    parts = single_file.read_single_file(Path("sd.safetensors"))
    assert UNetConfig.from_diffusers(parts["unet"][0]) == files.unet
    assert VAEConfig.from_diffusers(parts["vae"][0]) == files.vae
    assert shapes(parts["unet"][1]) == shapes(unet.state_dict())
    assert shapes(parts["vae"][1]) == shapes(vae.state_dict())
    assert parts["text_encoder"][0].items() <= files.configs["text_encoder"].items()

    lora.attach(unet, "attention", 4, torch.Generator())
    assert len(lora.layers(unet)) == 128
    assert (
        sum(layer.down.numel() + layer.up.numel() for layer in lora.layers(unet).values())
        == 797_184
    )


@pytest.mark.parametrize(
    ("name", "layers", "steps"),
    [("authors_rl_lora", 128, 50), ("authors_sft_lora", 128, 10), ("kohya_lora", 192, 10)],
)
def test_the_real_lora_lists(shared, name, layers, steps):
    tensors = {
        k: v.contiguous().clone() for k, v in listed(shared, name).items() if "lora_te" not in k
    }
    save_file(tensors, "lora.safetensors")
    adapter = read_glasses("lora.safetensors")
    PriorFiles(str(shared / "formats/sd15")).check_lora(adapter.lora)
    assert (len(adapter.lora), adapter.config.steps) == (3 * layers, steps)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, "v_prediction"),
        ("unet/config.json", {"addition_embed_type": "text_time"}, "SDXL"),
        ("unet/config.json", {"use_linear_projection": True}, "use_linear_projection"),
        ("unet/config.json", {"in_channels": 9}, "inpainting"),
        ("unet/config.json", {"layers_per_block": 3}, "lacks tensor down_blocks.0.resnets.2"),
        ("unet/config.json", {"cross_attention_dim": 8}, r"attn2.to_k.weight as \[32, 32\]"),
    ],
)
def test_other_models_are_refused_by_name(copy, file, change, cause):
    tiny.edit_json(copy / file, **change)
    with pytest.raises(UserError, match=cause):
        library.load_prior(copy)


def test_pickled_truncated_and_sdxl_files_are_refused(copy):
    save_file({"conditioner.embedders.0.x": torch.ones(1)}, "xl.safetensors")
    with pytest.raises(UserError, match="SDXL"):
        library.load_prior("xl.safetensors")
    path = copy / "unet" / WEIGHTS
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="not a whole safetensors"):
        library.load_prior(copy)
    path.rename(path.with_suffix(".bin"))
    for attempt in (lambda: library.load_prior(copy), lambda: library.load(copy / "unet")):
        with pytest.raises(UserError, match=r"pickled.*\.safetensors"):
            attempt()


def tuned(sd, **options):
    config = peft.LoraConfig(
        r=2,
        target_modules=["to_q", "to_out.0", "proj_in", "conv1"],
        init_lora_weights=False,
        **options,
    )
    return peft.get_peft_model(diffusers.UNet2DConditionModel.from_pretrained(sd / "unet"), config)


def unet_with(path, sd):
    return library.load(path, "cpu", torch.float32, prior=sd).editor.prior.unet


@pytest.mark.parametrize(
    "options",
    [{"lora_alpha": 6}, {"lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"to_q": 1}}],
)
def test_peft_folders_keep_their_alpha(sd, options):
    model = tuned(sd, **options)
    model.save_pretrained("lora")
    assert_close(unet_with("lora", sd)(X, 9, CONTEXT), model(X, 9, CONTEXT).sample)


@pytest.mark.parametrize("style", ["diffusers", "authors_rl", "kohya", "diffusers_with_alpha"])
def test_single_lora_files(sd, style, capsys):
    alpha = 5 if style in ("kohya", "diffusers_with_alpha") else 2
    model = tuned(sd, lora_alpha=alpha)
    tensors = {
        k.removeprefix("base_model.model."): v
        for k, v in peft.get_peft_model_state_dict(model).items()
    }
    metadata = model.peft_config["default"].to_dict() if style == "diffusers_with_alpha" else None
    if style == "authors_rl":
        tensors = diffusers.utils.convert_state_dict_to_diffusers(tensors)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        "lora", tensors, unet_lora_adapter_metadata=metadata
    )
    if style == "kohya":
        kohya = {}
        for key, tensor in tensors.items():
            layer, factor = key.split(".lora_")
            layer = "lora_unet_" + layer.replace(".", "_")
            kohya[f"{layer}.lora_{'down' if factor[0] == 'A' else 'up'}.weight"] = tensor
            kohya[f"{layer}.alpha"] = torch.tensor(5.0)
        save_file(kohya, "lora/pytorch_lora_weights.safetensors")
    assert_close(unet_with("lora", sd)(X, 9, CONTEXT), model(X, 9, CONTEXT).sample)
    assert ("alpha = rank" in capsys.readouterr().out) == (alpha == 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"unet.nowhere.lora_A.weight": torch.ones(2, 4)}, "nowhere.down matches no layer"),
        ({"unet.conv_out.lora_A.weight": torch.ones(2, 32, 3, 3)}, "conv_out.up is missing"),
        ({"unet.conv_in.lora_B.weight": torch.ones(31, 2, 1, 1)}, r"conv_in.up is \[31"),
        ({"unet.conv_in.lora_B.weight": torch.full((32, 2, 1, 1), torch.nan)}, "not finite"),
        ({"unet.conv_in.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector.*DoRA"),
        ({"lora_te_text_model_x.lora_up.weight": torch.ones(2, 2)}, "text encoder"),
    ],
)
def test_a_lora_that_cannot_be_applied_is_refused_by_name(sd, change, cause):
    good = {
        "unet.conv_in.lora_A.weight": torch.ones(2, 4, 3, 3),
        "unet.conv_in.lora_B.weight": torch.ones(32, 2, 1, 1),
    }
    save_file(good | change, "lora.safetensors")
    with pytest.raises(UserError, match=cause):
        unet_with("lora.safetensors", sd)


@pytest.mark.parametrize("targets", ["attention", "wide"])
def test_export_gives_the_same_unet_in_diffusers(ggl, refused, latent, sd, targets):
    ggl("train-sft", latent, f"--targets {targets} --steps 2 --lr 0.02 --updates 1 --out run")
    ggl("export run --out lora")
    reference = diffusers.UNet2DConditionModel.from_pretrained(sd / "unet")
    untuned = reference(X, 9, CONTEXT).sample
    tensors, alphas = diffusers.StableDiffusionPipeline.lora_state_dict(
        "lora", weight_name="pytorch_lora_weights.safetensors"
    )
    diffusers.StableDiffusionPipeline.load_lora_into_unet(tensors, alphas, reference)
    expected = reference(X, 9, CONTEXT).sample
    assert (expected - untuned).abs().max() > 1e-2
    assert_close(unet_with("run", sd)(X, 9, CONTEXT), expected)
    assert "exists" in refused("export run --out lora")
