"""Drafters with random weights, and their logits as PyTorch computes them.

DFlash is the `dflash` package's model, and both it and DSpark are also the `speculators` package's. transformers drops
Qwen3.5's MTP head, so that is put together here from its layers, by the head's published description.

Each class saves itself, and has `logits(ids, before)`: for the tokens after `ids`, given the token before each.
"""

import copy
import importlib.util
import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

PACKAGES = Path(os.environ.get("EVERKERNEL_DRAFTERS", Path(__file__).parents[2] / "build/drafters"))
sys.path.append(str(PACKAGES))

MASK = 7
DRAFTS = 5
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 72}


def randomize(module):
    """With values that bf16 holds exactly."""
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.uniform_(0.5, 1.5) if weight.dim() == 1 else weight.normal_(std=weight.shape[1] ** -0.5)
            weight.copy_((weight * (4 if "markov_w1" in name else 1)).bfloat16())
    return module.eval()


def in_type(module, dtype):
    """Only its weights are converted: RoPE's frequencies stay exact."""
    module = copy.deepcopy(module)
    for weight in module.parameters():
        weight.data = weight.data.to(dtype)
    return module


def layer_config(target, **settings):
    sizes = {"hidden_size": target.config.hidden_size, "vocab_size": target.config.vocab_size, "head_dim": 16}
    return Qwen3Config(**sizes, **LAYERS, rope_theta=500, **settings)


def target_states(target, ids):
    return target(torch.tensor([ids]), output_hidden_states=True).hidden_states


class Dflash:
    def __init__(self, target, own=None, **settings):
        from dflash.model import DFlashDraftModel

        dflash_config = {"mask_token_id": MASK, "block_size": DRAFTS + 1, **(own or {})}
        layers = target.config.num_hidden_layers
        config = layer_config(target, num_target_layers=layers, dflash_config=dflash_config, **settings)
        self.target, self.model = target, randomize(DFlashDraftModel(config))

    def save(self, folder, dtype=torch.bfloat16):
        in_type(self.model, dtype).save_pretrained(folder)
        return folder

    def block_logits(self, states, anchors):
        """For a batch, from the target's states before the anchors."""
        from dflash.model import extract_context_feature

        block = torch.cat([anchors[:, None], torch.full((len(anchors), DRAFTS), MASK)], 1)
        hidden = self.model(
            target_hidden=extract_context_feature(states, self.model.target_layer_ids),
            noise_embedding=self.target.get_input_embeddings()(block),
            position_ids=torch.arange(states[0].shape[1] + DRAFTS + 1)[None],
        )
        return self.model.compute_logits(hidden[:, 1:], self.target.lm_head)

    def logits(self, ids, before):
        return self.block_logits(target_states(self.target, ids[:-1]), torch.tensor(ids[-1:]))[0]


def enter_speculators():
    """Its __init__ imports the training code and all that this needs."""
    if "speculators" not in sys.modules:
        for name in ("speculators", "speculators.models"):
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
        from speculators import config

        vars(sys.modules["speculators"]).update({name: getattr(config, name) for name in config.__all__})


class Speculator:
    def __init__(self, target, kind, known_tokens=None):
        enter_speculators()
        from speculators.models.dflash.core import DFlashDraftModel
        from speculators.models.dspark.core import DSparkDraftModel

        vocabulary = target.config.vocab_size
        known = torch.arange(vocabulary) if known_tokens is None else torch.tensor(known_tokens)
        model_class, settings = (DSparkDraftModel, {"markov_rank": 16}) if kind == "dspark" else (DFlashDraftModel, {})
        model_class.config_class.model_rebuild(_types_namespace={"torch": torch})
        config = model_class.config_class(
            transformer_layer_config=layer_config(target, attn_implementation="eager"),
            draft_vocab_size=len(known),
            block_size=DRAFTS + (kind != "dspark"),
            aux_hidden_state_layer_ids=[0, 2, 5],
            mask_token_id=MASK,
            **settings,
        )
        self.target, self.known, self.model = target, known, randomize(model_class(config))
        self.model.load_vocab_mappings(torch.isin(torch.arange(vocabulary), known), known - torch.arange(len(known)))
        self.model.embed_tokens.load_state_dict(target.get_input_embeddings().state_dict())
        if known_tokens is None:
            self.model.lm_head.load_state_dict(target.lm_head.state_dict())

    def save(self, folder):
        in_type(self.model, torch.bfloat16).save_pretrained(folder)
        return folder

    def logits(self, ids, before):
        """Of the tokens that it knows. It has only a pass for training, which wants text after the anchor too."""
        model, padded = self.model, ids + [0] * (DRAFTS + 1)
        states = target_states(self.target, padded)
        hidden, logits, *_ = model._backbone_forward(
            torch.cat([states[index] for index in model.target_layer_ids], -1),
            torch.tensor([padded]),
            (torch.arange(len(padded)) == len(ids) - 1)[None],
            states[-1],
            torch.zeros(1, len(padded), dtype=torch.long),
            max_anchors=1,
        )
        if not model.config.sample_from_anchor:
            return logits[0, 1:]
        return (logits + model.markov_head.block_bias(prev_token_ids=torch.tensor([before]), hidden_states=hidden))[0]


class Mtp:
    """Entry p of its cache is made of token p + 1 and the state that chose it: the target's, or later its own."""

    def __init__(self, target):
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        layer = type(target.model)(config)
        width = config.hidden_size
        layer.fc = torch.nn.Linear(2 * width, width, bias=False)
        layer.pre_fc_norm_embedding, layer.pre_fc_norm_hidden = copy.deepcopy(layer.norm), copy.deepcopy(layer.norm)
        self.target, self.model = target, randomize(layer)

    def save(self, folder):
        """Into the target's own folder."""
        own = {f"mtp.{name}": weight.bfloat16() for name, weight in self.model.state_dict().items()}
        del own["mtp.embed_tokens.weight"]
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))

    def logits(self, ids, before):
        model, states = self.model, target_states(self.target, ids[:-1])[-1]
        for drafted in range(len(before)):
            embeddings = self.target.get_input_embeddings()(torch.tensor([ids[1:] + before[1 : drafted + 1]]))
            joined = torch.cat([model.pre_fc_norm_embedding(embeddings), model.pre_fc_norm_hidden(states)], -1)
            latest = model(inputs_embeds=model.fc(joined), use_cache=False).last_hidden_state[:, -1:]
            states = torch.cat([states, latest], 1)
        return self.target.lm_head(states[0, -len(before) :])
