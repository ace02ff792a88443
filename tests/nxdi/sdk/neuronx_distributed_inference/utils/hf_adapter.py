import json
from pathlib import Path


def load_pretrained_config(folder):
    """Reads config.json as transformers 4.57 does, which knows no rope_parameters."""

    def load_config(config):
        written = json.loads(Path(folder, "config.json").read_text())
        written.pop("rope_parameters", None)
        window = 4096 if written["model_type"] == "mistral" else None
        defaults = {"rope_theta": 10000.0, "rope_scaling": None, "sliding_window": window}
        vars(config).update(defaults | written)

    return load_config
