"""A model's attention, read from a preset, a `config.json`, a folder or the Hugging Face Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_tune.errors import InputError, unknown
from attn_tune.problem.files import parse_json, read_document
from attn_tune.problem.layers import Layer, read_layers
from attn_tune.problem.model_config import ModelConfig
from attn_tune.problem.presets import PRESETS

CONFIG_FILE = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...]  # one for each distinct attention
    context: int | None  # None, like `dtype`, when the config does not say
    dtype: str | None

    @classmethod
    def from_config(cls, name: str, document: Any) -> "Model":
        """`document` is a parsed `config.json`."""
        config = ModelConfig.of_language_model(document)
        if evidence := _evidence_of_encoder(config):
            raise InputError(f"{evidence}, so it is not a causal decoder; describe its attention in a workload file")
        context = config.count("max_position_embeddings") if config.has("max_position_embeddings") else None
        return cls(name, read_layers(config), context, str(config.get("dtype")) if config.has("dtype") else None)


def read_model(source: str) -> Model:
    """`source` is, in order of precedence, a preset, a config file, a folder that holds one, or a Hugging Face id."""
    if source.lower() in PRESETS:
        return Model.from_config(source.lower(), PRESETS[source.lower()])
    name, path = _locate(source)
    return read_document(path, lambda data: Model.from_config(name, parse_json(data)))


def _locate(source: str) -> tuple[str, Path]:
    """The model's name and its config file."""
    try:
        path = Path(source).expanduser()
        exists = bool(source) and path.exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read the model {source!r:.200}: {error}") from None
    if exists or path.suffix == ".json":
        path = path / CONFIG_FILE if path.is_dir() else path
        return path.parent.resolve().name if path.name == CONFIG_FILE else path.stem, path
    if _HUB_ID.fullmatch(source):
        return path.name, _download_config(source)
    if "/" in source or "\\" in source:
        raise InputError(f"the model {source!r} is not a file, a folder or a Hugging Face id")
    raise InputError(f"{unknown('model', source, PRESETS)}; or give a {CONFIG_FILE}, a folder or a Hugging Face id")


def _download_config(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download  # slow to import

        return Path(hf_hub_download(repository, CONFIG_FILE))
    except Exception as error:  # the client lets the errors of its HTTP library through, which share no base
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"the model {repository!r} is not a file or a folder, and Hugging Face gave no {CONFIG_FILE}: {cause}"
        ) from None


def _evidence_of_encoder(config: ModelConfig) -> str | None:
    """The field, if any, which shows that queries also see later keys."""
    is_bert = "bert" in config.model_type and not config.is_on("is_decoder")
    shows = {
        "is_encoder_decoder": config.is_on("is_encoder_decoder"),
        "is_causal": not config.is_on("is_causal", default=True),
        "use_bidirectional_attention": config.get("use_bidirectional_attention") in (True, "all"),
        "architectures": bool(re.search("MaskedLM|ImageClassification", str(config.get("architectures")))),
        "model_type": is_bert,
    }
    return next((f"{config.path(name)} is {json.dumps(config.get(name))}" for name in shows if shows[name]), None)
