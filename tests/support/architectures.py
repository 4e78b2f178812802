"""A tiny model of every architecture that transformers lists, shrunk from its default config."""

import contextlib
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
INPUT_MARK, OUTPUT_MARK = 1.0, 2.0
MAX_PARAMETERS = 15_000_000

_VOCABULARY = 328  # No layer of a shrunken model has this size by chance.
_SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads num_heads "
    "n_head n_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok "
    "mamba_n_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv d_head",
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim "
    "mamba_d_head word_embed_proj_dim out_hidden_size",
    48: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp d_inner",
    _VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size text_vocab_size "
    "unpadded_vocab_size",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_LATENT = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "qk_rope_head_dim": 16}
# Settings that the default config leaves out, or that must change along with the sizes.
_NEEDS = {
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "gptj": {"rotary_dim": 8},
    "esm": {"vocab_size": _VOCABULARY, "pad_token_id": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"hidden_size": 16, "num_heads": 2, "head_dim": 16, "n_groups": 1},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
}
_LAYER_COUNTS = {key for key in _SMALL if "layer" in key or key == "depth"}


def tiny_model(model_type, class_name):
    """With marked embedding matrices and zeros elsewhere. None if it cannot be built small."""
    for keep in (set(), _LAYER_COUNTS):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = CONFIG_MAPPING[model_type](**_NEEDS.get(model_type, {}))
            _shrink(config, keep)
            model_class = getattr(transformers, class_name)
            if not isinstance(config, model_class.config_class):
                config = config.get_text_config()
            config.validate()
            with torch.device("meta"):
                model = model_class(config)
            if model.num_parameters() <= MAX_PARAMETERS:
                return _materialise(model)
    return None


def embedding_weight(model, side):
    with contextlib.suppress(NotImplementedError, AttributeError):
        return getattr(model, f"get_{side}_embeddings")().weight
    return None


def _shrink(config, keep):
    layers = vars(config).get("num_hidden_layers")
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, keep)
        elif isinstance(value, list) and len(value) == layers and not keep:
            vars(config)[key] = [value[0], value[-1]]
        elif type(value) is not int or key in keep:
            continue
        elif key in _SMALL:
            vars(config)[key] = (
                _VOCABULARY if _SMALL[key] == _VOCABULARY else min(value, _SMALL[key])
            )
        elif key.endswith(("token_id", "padding_idx")):
            vars(config)[key] = min(value, 2)
        elif value > 1024:
            vars(config)[key] = 128


def _materialise(model):
    zeros = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            fresh = torch.nn.Parameter(torch.zeros_like(parameter, device="cpu"), False)
            setattr(module, name, zeros.setdefault(parameter, fresh))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    for side, mark in (("input", INPUT_MARK), ("output", OUTPUT_MARK)):
        if (weight := embedding_weight(model, side)) is not None:
            weight.fill_(mark)
    return model


def streaming_error(model_type, folder, crowded=0, **options):
    """How far the probe's loss is from plain transformers', for a tiny model of random weights.

    None if transformers cannot build, save, load and run one.
    """
    from screener.measure.probe.runtime.batches import forward
    from screener.measure.probe.runtime.loading import open_model
    from screener.measure.probe.runtime.passages import Window
    from tests.support.models import save, tiny_tokenizer
    from tests.support.probing import CPU, checkpoint_at

    torch.manual_seed(0)
    sequences = [torch.randint(5, 290, (length,)) for length in (9, 5, 7)]
    sequences[2][:4] = sequences[0][:4]
    try:
        model = tiny_model(model_type, (KINDS["vision-language"] | KINDS["causal"])[model_type])
        for name, parameter in model.named_parameters():
            parameter.data.normal_(mean=int("norm" in name and "bias" not in name), std=0.2)
        save(model, folder, tokenizer=tiny_tokenizer(300))
        plain = type(model).from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            logits = [plain(input_ids=ids[None], use_cache=False).logits[0] for ids in sequences]
    except Exception:
        return None
    with open_model(checkpoint_at(folder), CPU, exact=True, **options) as streamed:
        # These come first in a packed row, and push the others past any position that is learnt.
        crowd = [Window((1 + n % 4, 5 + n // 4, *range(5, 15)), 0, 11) for n in range(crowded)]
        windows = [Window(tuple(ids.tolist()), 0, 1) for ids in sequences]
        outcomes = forward(streamed, windows + crowd * streamed.can_pack(12))[: len(windows)]
    losses = (
        torch.nn.functional.cross_entropy(each[:-1], ids[1:]).item()
        for each, ids in zip(logits, sequences, strict=True)
    )
    pairs = zip(outcomes, losses, strict=True)
    return max(abs(outcome.by_token["nats"].mean() / loss - 1) for outcome, loss in pairs)
