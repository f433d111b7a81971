"""DeepFloyd IF's stage I against diffusers, on a tiny random model."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import assert_close

import ggl as library
from ggl.diffusion.noise import Noise


@pytest.fixture(scope="module")
def floyd(tmp_path_factory):
    from diffusers import DDPMScheduler, IFPipeline, UNet2DConditionModel
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        out_channels=6,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        act_fn="gelu",
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        attention_head_dim=8,
        cross_attention_dim=64,
        cross_attention_norm="group_norm",
        encoder_hid_dim=24,
        norm_num_groups=8,
        resnet_time_scale_shift="scale_shift",
    )
    scheduler = DDPMScheduler(
        beta_schedule="squaredcos_cap_v2",
        variance_type="learned_range",
        thresholding=True,
        dynamic_thresholding_ratio=0.95,
        sample_max_value=1.5,
    )
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *tiny.LETTERS]
    tokenizer = T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    encoder = T5EncoderModel(
        T5Config(vocab_size=len(pieces), d_model=24, d_kv=8, d_ff=16, num_layers=1)
    )
    parts = tokenizer, encoder.eval(), tiny.shaken(unet), scheduler
    pipeline = IFPipeline(*parts, None, None, None, requires_safety_checker=False)
    folder = tmp_path_factory.mktemp("floyd")
    pipeline.save_pretrained(folder)
    return folder, pipeline


def test_the_unet_and_t5(floyd):
    folder, pipeline = floyd
    prior, x = library.load_prior(folder, "cpu", torch.float32), torch.randn(2, 3, 8, 8)
    expected = torch.cat(pipeline.encode_prompt(" A Skull"))
    assert_close(prior.text([" A Skull", ""], "cpu"), expected)
    assert_close(prior.unet(x, 400, expected), pipeline.unet(x, 400, expected).sample)


def test_sampling_with_guidance_learned_variance_and_thresholding(floyd):
    folder, pipeline = floyd
    options = {"num_inference_steps": 5, "guidance_scale": 7, "clean_caption": False}
    expected = pipeline("a skull", generator=Noise(0, [0]).streams, output_type="pt", **options)
    lab = library.Lab(library.load_prior(folder, "cpu", torch.float32), steps=5, guidance=7)
    assert_close(lab.generate("a skull"), ((expected.images + 1) / 2).clamp(0, 1), 1e-3)


def test_saved_embeddings_stand_in_for_t5(floyd, ggl, refused):
    folder, prompts = floyd[0], ["", "skull", "waterfall"]
    embedded = library.load_prior(folder, "cpu").text(prompts, "cpu")
    save_file({p: e.clone() for p, e in zip(prompts, embedded, strict=True)}, "saved.safetensors")
    shutil.copytree(folder, "bare", ignore=shutil.ignore_patterns("text_encoder", "tokenizer"))
    for kind in ("anagram", "hybrid"):
        flags = f"--prompt skull --{kind} waterfall --steps 3 --count 1 --overwrite"
        ggl("sample", folder, flags, "--out whole")
        ggl("sample bare --embeddings saved.safetensors", flags, "--out saved")
        assert_close(*(tiny.read(f"{out}/0000.png") for out in ("saved", "whole")), 0.01)
    assert "'dog'" in refused("sample bare --embeddings saved.safetensors --prompt dog --out x")
    assert "--embeddings" in refused("sample bare --prompt skull --out x")
