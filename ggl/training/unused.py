"""Training flags that would do nothing in a given run, each with the reason."""

from ggl.classifiers.spec import ClassifierSpec
from ggl.config import RlConfig, SftConfig, TrainConfig
from ggl.editors.choice import unused_flags
from ggl.editors.configs import CascadeConfig, DenoiseConfig, DiffusionConfig, EditorConfig
from ggl.runtime.errors import UserError
from ggl.runtime.records import refuse_unused
from ggl.training.settings import recipe_defaults


def _unused_by_sft(config: SftConfig, editor: EditorConfig, on_crops: bool) -> dict[str, str]:
    reasons, loss, has_clean = {}, config.loss, config.damage.leaves_clean_targets
    if not has_clean:
        reasons["feature_weight"] = "no image has a clean target"
    if on_crops:
        reasons["label_weight"] = "training takes one tile of each image, and a tile has no label"
    if not (on_crops and isinstance(editor, DenoiseConfig)):
        reasons["lens"] = "this run trains no restorer behind a prior"
    elif isinstance(editor, CascadeConfig) and loss.lens:
        reasons["tone"] = "the restorer behind the prior does the gains' work; see --no-lens"
    is_one_pass = isinstance(editor, DenoiseConfig) and editor.steps == 1
    if is_one_pass or not isinstance(editor, DiffusionConfig):
        reasons["last_steps"] = "the edit is a single pass"
    pixels = loss.pixel_weight and (has_clean or config.masks)
    if not (loss.label_weight or pixels or (loss.feature_weight and has_clean)):
        raise UserError("every loss is off or has no target; raise --label-weight")
    return reasons


def _unused_by_rl(config: RlConfig, has_gains: bool) -> dict[str, str]:
    reasons = {}
    if config.rl.ppo_epochs == 1:
        reasons["clip"] = "with one epoch a round the ratio is 1; see --ppo-epochs"
    if config.rl.group == 1:
        reasons["kl_weight pixel_weight masks tone"] = "per-step PPO (--group 1) has no such term"
    elif config.masks and not config.rl.pixel_weight:
        reasons["masks"] = "--pixel-weight is 0"
    if config.rl.group > 1:
        reasons["rollouts min_std"] = "it is for per-step PPO; see --group 1"
    if not has_gains:
        reasons["tone_rate"] = "this run learns no gains"
    return reasons


def check_flags_take_effect(
    config: TrainConfig, editor: EditorConfig, spec: ClassifierSpec, has_init: bool, on_crops: bool
) -> None:
    reasons = (
        unused_flags([editor], config.edit) | spec.unused_flags() | config.damage.unused_flags()
    )
    if not (config.damage.leaves_clean_targets or config.masks):
        reasons["pixel_weight"] = "no image has a target, without --degrade, --clean or --masks"
    if not isinstance(editor, DiffusionConfig):
        reasons["rank targets recompute tone"] = "a restorer has no prior and no LoRA"
    elif has_init:
        reasons["rank targets"] = "--init brings its own LoRA"
    if isinstance(editor, DiffusionConfig) or config.damage.has_good:
        reasons["anchor_weight"] = "it is for a restorer that learns without --degrade or --clean"
    if isinstance(config, SftConfig):
        reasons |= _unused_by_sft(config, editor, on_crops)
    if isinstance(config, RlConfig):
        has_gains = isinstance(editor, DiffusionConfig) and config.weights.tone
        reasons |= _unused_by_rl(config, has_gains and config.rl.group > 1)
    refuse_unused(config, recipe_defaults(type(config), config.recipe), reasons)
