"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from ggl.runtime.errors import UserError

CLASSIFIER_NAME = re.compile(r"(clip|open_clip|timm|hf|probe):(.+?)(?:@([1-9]\d*))?")
ASSETS = Path(__file__).parents[1] / "assets"
PRIOR_FILE = "prior.safetensors"  # in a run of train-prior
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".pkl")
PICKLE_REMEDY = "pickles can run code and are never opened; get or convert a .safetensors copy"
_DAY = 86_400  # seconds
_LOG_IN = "log in with hf auth login, or set HF_TOKEN"


def check_model_name(name: str) -> None:
    """Refuse a pickle, or a path that isn't there, before anything is downloaded."""
    if name.lower().endswith(PICKLE_SUFFIXES):
        raise UserError(f"{name} is a pickled file: {PICKLE_REMEDY}")
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if (is_path or name.endswith(".safetensors")) and not Path(name).exists():
        raise UserError(f"{name} does not exist; give a model folder or a hub name")


def absolute_name(name: str) -> str:
    """A model name that means the same from any working directory."""
    return str(Path(name).resolve()) if Path(name).exists() and not _is_shipped(name) else name


def _is_shipped(name: str) -> bool:
    """A folder of data may share a name with what we ship, such as mnist."""
    ships = any(path.stem == name for path in ASSETS.rglob("*.safetensors"))
    return ships and not any(Path(name).glob("*.safetensors"))


def own_prior_file(name: str) -> Path | None:
    """The file behind a shipped prior or a run of train-prior; or `name`, if it is a file."""
    path = ASSETS / "priors" / f"{name}.safetensors" if _is_shipped(name) else Path(name)
    if found := [file for file in (path, path / PRIOR_FILE) if file.is_file()]:
        return found[0]
    if _is_shipped(name) or (path / "checkpoint.safetensors").is_file():
        raise UserError(f"{name} holds no prior; give a model, or a finished run of train-prior")
    return None


def absolute_classifier(name: str) -> str:
    match = CLASSIFIER_NAME.fullmatch(name)
    if not match:
        return absolute_name(name)
    return name.replace(f":{match[2]}", f":{absolute_name(match[2])}", 1)


def same_model(first: object, second: object) -> bool:
    """Whether the second name is a local copy of a hub model, or of a folder that has moved."""

    def identity(name: str) -> tuple[str, ...]:
        match = CLASSIFIER_NAME.fullmatch(name)
        return (match[1], Path(match[2]).name, match[3]) if match else (Path(name).name,)

    def is_local(name: str) -> bool:
        match = CLASSIFIER_NAME.fullmatch(name)
        return Path(match[2] if match else name).exists()

    old, new = str(first), str(second)
    # Two folders that both exist may be different models, whatever they are called.
    return old == new or (is_local(new) and not is_local(old) and identity(old) == identity(new))


def model_version(name: str) -> str:
    """Changes when the weights or settings of a local model do."""
    path = Path(name)
    files = [path] if path.is_file() else []
    if name and path.is_dir() and not _is_shipped(name):
        files = sorted([*path.rglob("*.safetensors"), *path.rglob("*config.json")])
    return str([file.stat().st_mtime_ns for file in files if file.exists()])


def model_folder(name: str, patterns: list[str]) -> Path:
    """The folder `name`, or the hub's copy of its files that match `patterns`."""
    check_model_name(name)
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    # Mirrors ask for a timeout of years, which overflows the client's wait for a socket.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except GatedRepoError as error:
        raise UserError(
            f"{name} is gated; accept its terms at https://huggingface.co/{name}, then {_LOG_IN}"
        ) from error
    except Exception as error:  # the hub client raises from several unrelated hierarchies
        private = f" (if it is private, {_LOG_IN})" * isinstance(error, RepositoryNotFoundError)
        raise UserError(
            f"can't download {name} ({type(error).__name__}); check the name{private}, or copy the "
            f"model into a local folder named {Path(name).name} and pass its path in its place"
        ) from error


def cached_conversion(snapshot: Path) -> Path | None:
    """The folder in the hub's cache that holds a repository's safetensors from a pull request."""
    commits = (ref.read_text() for ref in sorted(snapshot.parent.parent.glob("refs/refs/pr/*")))
    folders = (snapshot.with_name(commit) for commit in commits)
    return next((folder for folder in folders if (folder / "model.safetensors").is_file()), None)


def weights_file(folder: Path, stem: str) -> Path:
    """`stem`.safetensors in `folder`, or its fp16 variant."""
    for name in (f"{stem}.safetensors", f"{stem}.fp16.safetensors"):
        if (folder / name).is_file():
            return folder / name
    if any(path.suffix in PICKLE_SUFFIXES for path in folder.glob("*")):
        raise UserError(f"{folder} holds only pickled weights: {PICKLE_REMEDY}")
    raise UserError(f"{folder} has no {stem}.safetensors; give a complete model folder")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"can't read {path} ({error}); restore it or give another path") from error
