"""Shrinks a published config to a tiny model, and saves it in its published layout."""

import json
import math
import re
import warnings

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_tokenizer

LAYERS, VOCABULARY = 6, 768
_SIZES = {
    1: "n_group topk_group",
    2: "num_experts_per_tok top_k_experts num_key_value_heads swa_num_key_value_heads n_groups "
    "linear_num_key_heads o_groups index_n_heads depth vt_num_hidden_layers "
    "num_global_key_value_heads",
    4: "num_attention_heads swa_num_attention_heads num_heads vt_num_attention_heads num_experts "
    "n_routed_experts num_local_experts linear_num_value_heads mamba_num_heads",
    LAYERS: "num_hidden_layers",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim ssm_state_size time_step_rank",
    32: "head_dim attention_head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim "
    "qk_head_dim index_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim "
    "kv_lora_rank q_lora_rank o_lora_rank moe_latent_size moe_intermediate_size",
    64: "hidden_size out_hidden_size mm_hidden_size text_hidden_size vt_hidden_size "
    "projection_hidden_size vision_output_dim projector_input_dim projector_output_dim",
    96: "intermediate_size intermediate_size_mlp shared_expert_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size vt_intermediate_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_OF_RANDOM_WEIGHTS = ("untrained", "head_reinitialised")
_BLOCK = 48  # It divides no width, as DeepSeek's 128 does not divide 576.
_LINEAR = re.compile(r"(?!.*vis(ion|ual)).*layers\.\d+\..*(_proj\w*|\.w[123qko]\w*)\.weight")


def shrunk(config):
    """The same keys, with small sizes and with each list by layer cut to the first layers."""
    layers, small = config.get("num_hidden_layers"), {}
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            value = shrunk(value)
        elif key == "mrope_section":
            value = [2, 1, 1] if sum(value) == 32 else [6, 5, 5]
        elif key == "deepstack_visual_indexes":
            value = [0]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            value = 0 if key[:3] in ("bos", "eos", "pad") else VOCABULARY - len(key)
        elif key in ("layers_block_type", "hybrid_override_pattern"):
            value = value[2 : 2 + LAYERS]  # Attention comes late in these.
        elif isinstance(value, list) and layers and len(value) >= layers:
            value = value[:LAYERS]
        elif type(value) is int and key in _SMALL:
            value = min(value, _SMALL[key])
        small[key] = value
    if "kv_lora_rank" in small:  # Latent attention shares no keys among its heads.
        small["num_key_value_heads"] = small["num_attention_heads"]
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in small else {}
    return small


def save_twins(files, plain, published):
    """Saves one set of random weights twice, and returns transformers' class for them.

    The plain folder is as transformers saves it. The other has the published config, quantization
    and prediction layers.
    """
    stated = shrunk(files["config.json"])
    config = _config(stated)
    mappings = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    kind = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > 50e6:
            raise ValueError(f"it reads no sizes from this config, and has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(mean=int("norm" in name and "bias" not in name), std=0.1)
    model.save_pretrained(plain)

    floats = load_file(plain / "model.safetensors")
    stored = dict(floats)
    quantized = stated.get("text_config", {}).get("quantization_config") or {}
    quantized = stated.get("quantization_config") or quantized
    side_file = files.get("hf_quant_config.json", {}).get("quantization", {})
    if scheme := quantized | side_file:
        _quantize(floats, stored, scheme)
        if "weight_block_size" in quantized:
            quantized["weight_block_size"] = [_BLOCK, _BLOCK]
        save_file(floats, plain / "model.safetensors", {"format": "pt"})
    for extra in range(stated.get("num_nextn_predict_layers") or 0):
        stored |= _prediction_layer(stored, extra, stated["model_type"])
    published.mkdir(parents=True)
    save_file(stored, published / "model.safetensors", {"format": "pt"})
    for name, content in (files | {"config.json": stated}).items():
        (published / name).write_text(json.dumps(content))
    for folder in (plain, published):
        tiny_tokenizer().save_pretrained(folder)
    return kind


def _config(stated):
    """Adds to ``stated`` any tower that it leaves to a default, since that would be large."""
    family = stated["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        family = getattr(transformers, stated["architectures"][0]).config_class.model_type
    kind = transformers.CONFIG_MAPPING[family]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        defaults = kind()
    if tower := getattr(defaults, "vision_config", None):
        stated["vision_config"] = shrunk(tower.to_diff_dict()) | stated.get("vision_config", {})
    if hasattr(defaults, "projection_hidden_size"):
        stated["projection_hidden_size"] = _SMALL["projection_hidden_size"]
    floats = json.loads(
        json.dumps(stated | {"model_type": family}).replace("1e+308", "Infinity"),
        object_hook=lambda d: {
            k: v for k, v in d.items() if k not in ("quantization_config", "auto_map")
        },
    )
    return kind.from_dict(floats)


def _prediction_layer(stored, extra, family):
    """DeepSeek V3 and GLM number it after the last layer. Later families keep it apart."""
    is_apart = family.startswith(("deepseek_v4", "deepseek_ref", "nemotron"))
    last = re.compile(rf".*layers\.{LAYERS - 1}\.")
    prefix = f"mtp.{extra}." if is_apart else f"model.layers.{LAYERS + extra}."
    layer = {
        last.sub(prefix, name): each.clone() for name, each in stored.items() if last.match(name)
    }
    for name, each in layer.items():  # A copy would be a fault of its own.
        layer[name] = (
            each.flip(0) if each.ndim and each.itemsize > 1 and "shape" not in name else each
        )
    shapes = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,)}
    shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (VOCABULARY, 64))
    return layer | {
        f"{prefix}{name}.weight": torch.randn(shape) / 10 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def _quantize(floats, stored, scheme):
    """Puts codes in ``stored``, and the values that they stand for in ``floats``."""
    method = scheme.get("quant_method")
    for name, weight in list(floats.items()):
        stem = name.removesuffix("weight")
        if method == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            codes, scales, values = _mxfp4(weight.mT.contiguous())
            del stored[name]
            stored[f"{name}_blocks"], stored[f"{name}_scales"] = (
                codes.unflatten(-1, (-1, 16)),
                scales,
            )
            floats[name] = values.mT.contiguous()
        elif re.search(r"feed_forward\.experts\.\w+_proj$", name):  # Llama 4's are taken apart.
            *kinds, _ = name.rpartition(".")[2].split("_")
            del stored[name]
            for number, expert in enumerate(weight):
                for kind, part in zip(kinds, expert.T.chunk(len(kinds)), strict=True):
                    parts, values = _layer(part, scheme, True)
                    part.copy_(values)
                    module = f"{name.rpartition('.')[0]}.{number}.{kind}_proj"
                    stored |= {f"{module}.{k}": each.contiguous() for k, each in parts.items()}
        elif method != "mxfp4" and _LINEAR.fullmatch(name) and weight.ndim == 2:
            parts, floats[name] = _layer(weight, scheme, "expert" in name or "mlp" in name)
            del stored[name]
            stored |= {stem + part: each.contiguous() for part, each in parts.items()}


def _layer(weight, scheme, feeds_forward):
    algorithm, one = scheme.get("quant_algo"), torch.ones(())
    if algorithm == "NVFP4" or (algorithm == "MIXED_PRECISION" and feeds_forward):
        overall = weight.abs().max() / 6 / 448
        scales = (_peaks(weight, 1, 16) / 6 / overall).to(torch.float8_e4m3fn)
        codes, values = _fp4(weight, scales.float().repeat_interleave(16, -1) * overall)
        scales = {"weight_scale": scales, "weight_scale_2": overall, "input_scale": one}
        return {"weight": codes, **scales}, values
    if scheme.get("format") == "pack-quantized":
        scales = _peaks(weight, 1, 32) / 7
        codes = (weight / (each := scales.repeat_interleave(32, -1))).round()
        packed = _pairs((codes + 8).byte()).view(torch.int32)
        shape = torch.tensor(weight.shape)
        return {
            "weight_packed": packed,
            "weight_scale": scales,
            "weight_shape": shape,
        }, codes * each
    rows, width = weight.shape
    if "weight_block_size" in scheme:
        scales = _peaks(weight, _BLOCK, _BLOCK) / 448
        if is_exponent := scheme.get("scale_fmt") == "ue8m0":
            scales = scales.log2().ceil().exp2()
        each = torch.kron(scales, torch.ones(_BLOCK, _BLOCK))[:rows, :width]
        stored = (
            {"scale": scales.to(torch.float8_e8m0fnu)}
            if is_exponent
            else {"weight_scale_inv": scales}
        )
    else:
        each = weight.abs().max() / 448
        stored = {"weight_scale": each, "input_scale": one}
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, **stored}, codes.float() * each


def _peaks(weight, high, wide):
    pooled = torch.nn.functional.max_pool2d(weight.abs()[None], (high, wide), ceil_mode=True)
    return pooled[0]


def _mxfp4(weight):
    exponents = (_peaks(weight, 1, 32).log2() - math.log2(6)).ceil()
    codes, values = _fp4(weight, exponents.exp2().repeat_interleave(32, -1))
    return codes, (exponents + 127).byte(), values


def _fp4(weight, scales):
    nearest = ((weight / scales).abs()[..., None] - _FP4).abs().argmin(-1)
    return _pairs((nearest + 8 * (weight < 0)).byte()), _FP4[nearest] * weight.sign() * scales


def _pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def conformance(files, folder):
    """How far the probe's loss is from transformers', and the findings that the twin lacks."""
    import screener
    from screener.measure.probe.runtime.batches import forward
    from screener.measure.probe.runtime.loading import open_model
    from screener.measure.probe.runtime.passages import Window
    from tests.support.probing import CPU, checkpoint_at

    plain, published = folder / "plain" / "model", folder / "published" / "model"
    kind, ids = save_twins(files, plain, published), torch.randint(5, 700, (1, 24))
    with torch.no_grad():
        theirs = kind.from_pretrained(plain, dtype=torch.float32)
        logits = theirs(input_ids=ids, use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]).item()
    twin, found = (screener.screen(each, base="none") for each in (plain, published))
    new = {f.rule: f.message for f in found.findings}
    for finding in twin.findings:
        if finding.rule in _OF_RANDOM_WEIGHTS:
            new.pop(finding.rule, None)
    if not found.metrics.get("bits_per_byte_prose"):
        return math.inf, new
    with open_model(checkpoint_at(published), CPU, exact=True) as model:
        [outcome] = forward(model, [Window(tuple(ids[0].tolist()), 0, 1)])
    return abs(outcome.by_token["nats"].mean() / loss - 1), new
