"""Saves tiny random models with the trainers' own writers, on CPU ranks that talk over loopback.

    python tests/checkpoints/dialects/saves/regenerate.py TRAINER [VARIANT...]

Beside each run, `losses.json` holds the loss at each of `IDS` by the trainer's own forward pass.
Made with torch 2.13.0, transformers 5.27.1 and, installed with `--no-deps`: verl 0.9.1,
megatron-core 0.21.0 (0.16.1 for the variant `old`), torchtitan 0.4.0, ai2-olmo-core 3.0.0,
litgpt 0.5.13, and mlx-lm 0.32.2 with mlx-cpu.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import sys
import tempfile
import typing
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MLX_DISABLE_COMPILE="1")
os.environ.update(TORCHDYNAMO_DISABLE="1")

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

IDS = torch.tensor([[(7 * n * n + 3) % 260 for n in range(24)]])
TOKENS, WIDTH, INNER, LAYERS, HEADS, GROUPS, CONTEXT = 260, 16, 24, 2, 4, 2, 128


def prepare(model, forward, run):
    """Gives every weight a say in the loss, in values that bfloat16 holds, and notes that loss."""
    torch.manual_seed(dist.get_rank() if getattr(model, "is_split", False) else 0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            shared = torch.Generator().manual_seed(len(name))  # Ranks must agree on the norms.
            noise = torch.randn(weight.shape, generator=shared if weight.ndim == 1 else None)
            weight.copy_((0.3 * noise + ("norm" in name or "ln_f" in name)).bfloat16())
        note_losses(forward(IDS), run)


def note_losses(logits, run):
    losses = torch.nn.functional.cross_entropy(logits[0, :-1], IDS[0, 1:], reduction="none")
    if not dist.is_initialized() or dist.get_rank() == 0:
        run.mkdir(parents=True, exist_ok=True)
        (run / "losses.json").write_text(json.dumps([round(x, 5) for x in losses.tolist()]))


def config_of(family, **settings):
    sizes = {
        "vocab_size": TOKENS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    return transformers.AutoConfig.for_model(family, **sizes | settings)


def on_ranks(count, work, *arguments):
    def rank_main(rank, meeting):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=count)
        work(*arguments)
        dist.barrier()

    with tempfile.TemporaryDirectory() as scratch:
        meeting = (f"{scratch}/ranks",)
        torch.multiprocessing.start_processes(rank_main, meeting, count, start_method="fork")


def verl(run, variant):
    sys.modules["verl.workers.engine"] = mock.Mock(BaseEngine=object)  # It needs far more.
    import peft
    from omegaconf import OmegaConf
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    def work():
        config = config_of("qwen2", num_hidden_layers=1, tie_word_embeddings=variant != "fsdp2")
        config.architectures = ["Qwen2ForCausalLM"]
        model = transformers.Qwen2ForCausalLM(config)
        if variant == "lora":
            lora = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "down_proj"])
            model = peft.get_peft_model(model, lora)
        prepare(model.eval(), lambda ids: model(ids).logits, run)
        shape = {"ddp": 2, "fsdp": 2} if variant == "replicas" else {"fsdp": dist.get_world_size()}
        mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
        if variant == "fsdp1":
            model = torch.distributed.fsdp.FullyShardedDataParallel(
                model.bfloat16(), device_mesh=mesh, device_id=torch.device("cpu")
            )
        else:
            fully_shard(model.bfloat16(), mesh=mesh)
        contents = OmegaConf.create({"save_contents": ["model"], "load_contents": ["model"]})
        manager = FSDPCheckpointManager(model, checkpoint_config=contents)
        manager.save_checkpoint(f"{run}/global_step_20/actor", global_step=20)
        (run / "latest_checkpointed_iteration.txt").write_text("20")

    on_ranks({"replicas": 4, "fsdp2": 3}.get(variant, 2), work)


CUDA_STUBS = {"synchronize": None, "current_device": "cpu", "is_current_stream_capturing": False}
MEGATRON_OPTIONS = {
    "llama": "--untie-embeddings-and-output-weights --use-rope-scaling --rotary-base 500000",
    "qwen2": "--add-qkv-bias",
    "moe": "--qk-layernorm --kv-channels 8 --num-experts 2 --moe-router-topk 2 "
    "--moe-ffn-hidden-size 8 --num-layers 1",
}


def megatron(run, variant):
    """megatron.training's parser and megatron.core's writer; the training loop needs a GPU."""
    for name, stub in CUDA_STUBS.items():
        setattr(torch.cuda, name, mock.Mock(return_value=stub))
    root = Path(importlib.import_module("megatron").__path__[0])
    for path in root.glob("core/**/*.py"):
        if "\nimport triton" in path.read_text():  # GPU kernels, which are imported regardless.
            sys.modules[".".join(path.relative_to(root.parent).with_suffix("").parts)] = mock.Mock()
    vars(typing).setdefault("override", lambda method: method)  # These two are of Python 3.12.
    warnings.warn = lambda *_, skip_file_prefixes=(), **__: None
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    args = megatron_arguments(variant)

    def work():
        parallel_state.initialize_model_parallel(dist.get_world_size())
        tracker = tensor_parallel.get_cuda_rng_tracker()
        tracker.fork = lambda *_: contextlib.nullcontext()
        config = TransformerConfig(
            num_layers=args.num_layers,
            hidden_size=args.hidden_size,
            ffn_hidden_size=args.ffn_hidden_size,
            num_attention_heads=args.num_attention_heads,
            num_query_groups=args.num_query_groups,
            kv_channels=args.kv_channels,
            normalization=args.normalization,
            gated_linear_unit=args.swiglu,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=args.add_bias_linear,
            add_qkv_bias=args.add_qkv_bias,
            qk_layernorm=args.qk_layernorm,
            num_moe_experts=args.num_experts,
            moe_ffn_hidden_size=args.moe_ffn_hidden_size,
            moe_router_topk=args.moe_router_topk,
            tensor_model_parallel_size=dist.get_world_size(),
            use_cpu_initialization=True,
            moe_token_dispatcher_type="allgather",
        )
        layer = get_gpt_layer_local_spec(
            args.num_experts, qk_layernorm=args.qk_layernorm, normalization=args.normalization
        )
        model = GPTModel(
            config,
            layer,
            vocab_size=args.padded_vocab_size,
            max_sequence_length=args.max_position_embeddings,
            parallel_output=False,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_base=args.rotary_base,
            rope_scaling=args.use_rope_scaling,
        ).eval()
        model.is_split, rotary = True, model.rotary_pos_emb
        rotary._get_cached_emb = lambda length, offset, *_: rotary._get_emb_and_scale(
            length, offset
        )

        def forward(ids):
            mask = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
            return model(ids, None, mask)[..., : args.vocab_size]

        prepare(model, forward, run)
        # As its distributed optimizer names a flat buffer.
        key = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg"
        moments = ShardedTensor.from_rank_offsets(key, torch.ones(8), replica_id=dist.get_rank())
        state = {"args": args, "checkpoint_version": 3.0, "iteration": 20, "optimizer": moments}
        (save := run / "iter_0000020").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state | {"model": model.bfloat16().sharded_state_dict()}, str(save))
        (run / "latest_checkpointed_iteration.txt").write_text("20")

    on_ranks(2 if variant == "llama" else 1, work)


def megatron_arguments(variant):
    if variant == "old":  # That release ships no parser.
        return argparse.Namespace(
            num_layers=LAYERS,
            hidden_size=WIDTH,
            ffn_hidden_size=INNER,
            kv_channels=4,
            num_attention_heads=HEADS,
            group_query_attention=True,
            num_query_groups=GROUPS,
            vocab_size=TOKENS,
            padded_vocab_size=TOKENS + 12,
            max_position_embeddings=CONTEXT,
            normalization="RMSNorm",
            norm_epsilon=1e-5,
            qk_layernorm=True,
            swiglu=True,
            position_embedding_type="rope",
            rotary_base=10_000,
            use_rope_scaling=False,
            num_experts=None,
            moe_ffn_hidden_size=None,
            moe_router_topk=2,
            add_bias_linear=False,
            add_qkv_bias=False,
            untie_embeddings_and_output_weights=False,
        )
    from megatron.training.arguments import parse_args

    line = f"""--num-layers {LAYERS} --hidden-size {WIDTH} --ffn-hidden-size {INNER}
        --num-attention-heads {HEADS} --group-query-attention --num-query-groups {GROUPS}
        --max-position-embeddings {CONTEXT} --vocab-size {TOKENS} --swiglu --disable-bias-linear
        --normalization RMSNorm --position-embedding-type rope {MEGATRON_OPTIONS[variant]}"""
    with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *line.split()]):
        args = parse_args()
    args.padded_vocab_size = TOKENS + 12
    return args


def absent_from_this_torch(name):
    """torchtitan imports names from torch's nightly builds, for features that are not used here."""
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


def torchtitan(run, variant):
    from torch.distributed import pipelining

    vars(pipelining).setdefault("__getattr__", absent_from_this_torch)
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
    from torchtitan.models.llama3 import flavors as llama
    from torchtitan.models.qwen3 import flavors as qwen

    shared = {"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": GROUPS}
    shared |= {"attn_backend": "flex", "enable_sp": False}
    if variant == "llama":
        rope = ComplexRoPE.Config(dim=WIDTH // HEADS, max_context_length=CONTEXT, theta=500_000)
        layers = llama._build_llama3_layers(**shared, n_layers=1, hidden_dim=INNER, rope=rope)
        kind, norm = llama.Llama3Model, RMSNorm.Config(normalized_shape=WIDTH)
        base = config_of("llama", num_hidden_layers=1, rope_theta=500_000, rms_norm_eps=1e-5)
    else:
        rope = CosSinRoPE.Config(dim=8, max_context_length=CONTEXT, theta=10_000)
        experts = {"moe_hidden_dim": 8, "num_experts": 3, "top_k": 2, "enable_ep": False}
        layers = qwen._build_qwen3_moe_layers(
            **shared, **experts, n_layers=1, head_dim=8, rope=rope
        )
        kind, norm = qwen.Qwen3Model, qwen._qwen3_norm(WIDTH)
        experts = {"moe_intermediate_size": 8, "num_experts": 3, "num_experts_per_tok": 2}
        base = config_of(
            "qwen3_moe", num_hidden_layers=1, head_dim=8, norm_topk_prob=True, **experts
        )
    config = kind.Config(
        max_context_length=CONTEXT,
        dim=WIDTH,
        vocab_size=TOKENS,
        tok_embeddings=Embedding.Config(num_embeddings=TOKENS, embedding_dim=WIDTH),
        norm=norm,
        lm_head=Linear.Config(in_features=WIDTH, out_features=TOKENS),
        layers=layers,
    )

    def attend(query, key, value, *_, **__):  # Its own kernels need a GPU.
        heads_first = (each.transpose(0, 1) for each in (query, key, value))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)

    def work():
        model = config.build().eval()
        for layer in model.layers.values():
            layer.attention.inner_attention.forward = attend

        @mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float)  # As its experts round.
        def forward(ids):
            return model(ids[0], positions=torch.arange(ids.shape[1]))[None]

        prepare(model, forward, run)
        fully_shard(model.bfloat16(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        moments = {"state.norm.weight.exp_avg": torch.ones(WIDTH)}
        manager = CheckpointManager(
            CheckpointManager.Config(interval=20, keep_latest_k=0),
            model_parts=[model],
            optimizers=moments,
            lr_schedulers={"last_epoch": 20},
            ema=None,
            extra_states={},
            sd_adapter=None,
            base_folder=str(run),
        )
        manager.save(20)

    on_ranks(2 if variant == "llama" else 1, work)
    base.save_pretrained(run)


def olmo(run, variant):
    from olmo_core.distributed.checkpoint import _prepare_state_dict
    from olmo_core.nn.attention import SlidingWindowAttentionConfig
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.rope import StepwiseRoPEScalingConfig, YaRNRoPEScalingConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
    from olmo_core.train.checkpoint import Checkpointer

    reordered = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
    window = SlidingWindowAttentionConfig([4, -1], force_full_attention_on_first_layer=False)
    options = {
        "llama": {"n_layers": 1, "rope_scaling": StepwiseRoPEScalingConfig(old_context_len=16)},
        "qwen3": {"n_layers": 1, "qk_norm": True, "use_head_qk_norm": True, "head_dim": 8}
        | {"tie_word_embeddings": True},
        "olmo2": {"n_layers": 1, **reordered, "layer_norm_eps": 1e-6},
        "olmo3": {"n_layers": 2, **reordered, "sliding_window": window},
    }[variant]
    config = TransformerConfig.llama_like(
        d_model=WIDTH,
        vocab_size=TOKENS,
        n_heads=HEADS,
        n_kv_heads=GROUPS,
        feed_forward=FeedForwardConfig(INNER, bias=False),
        **options,
    )
    if variant == "olmo3":
        config = config.with_rope_scaling(YaRNRoPEScalingConfig(old_context_len=16))

    def work():
        model = config.build().eval()
        prepare(model, model, run)
        fully_shard(model.bfloat16(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        state = _prepare_state_dict(model) | {"optim": {"state.step": torch.ones(1)}}
        module = SimpleNamespace(state_dict_to_save=lambda: state)
        checkpointer = Checkpointer(work_dir=run, save_thread_count=1)
        checkpointer.save(run / "step20", module, {"global_step": 20})
        if dist.get_rank() == 0:  # As its ConfigSaverCallback does.
            document = json.dumps({"model": config.as_config_dict()})
            checkpointer.write_file(run / "step20", "config.json", document)

    on_ranks(2 if variant == "olmo2" else 1, work)


def litgpt(run, variant):
    import lightning
    import yaml
    from litgpt import lora, model, pretrain
    from litgpt.finetune.lora import save_lora_checkpoint
    from litgpt.utils import save_config

    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": 1, "intermediate_size": INNER}
    sizes |= {"block_size": CONTEXT, "vocab_size": TOKENS, "padded_vocab_size": TOKENS}
    name, options = {
        "llama": ("Llama-3.2-1B", {"n_query_groups": GROUPS}),
        "lora": ("Llama-3.2-1B", {"n_query_groups": GROUPS}),
        "qwen2": ("Qwen2.5-0.5B", {"n_query_groups": GROUPS}),
        "olmo2": ("OLMo-2-1124-7B", {"n_query_groups": HEADS}),
        "mixtral": ("Mixtral-8x7B-v0.1", {"n_query_groups": GROUPS, "n_expert": 3}),
        "pythia": ("pythia-14m", {"rotary_percentage": 0.5}),
    }[variant]
    fabric, save = lightning.Fabric(accelerator="cpu", devices=1), run / "step-00000020"
    if variant != "lora":
        network = model.GPT.from_name(name, **sizes, **options).eval()
        prepare(network, network, run)
        with mock.patch.object(pretrain, "save_hyperparameters"):  # It reads the command line.
            state = {"model": network.bfloat16(), "iter_num": 80, "step_count": 20}
            pretrain.save_checkpoint(fabric, state, None, save / "lit_model.pth")
        return
    adapter = {"lora_r": 2, "lora_alpha": 4, "lora_query": True, "lora_key": False}
    adapter |= {"lora_value": True, "lora_mlp": True, "lora_head": True}
    network = lora.GPT.from_name(name, **sizes, **options, **adapter).eval()
    prepare(network, network, run)
    base = torch.load(run.with_name("litgpt-llama") / "step-00000020/lit_model.pth")["model"]
    network.load_state_dict(base, strict=False)
    note_losses(network(IDS), run)
    save.mkdir()
    save_lora_checkpoint(fabric, network, save / "lit_model.pth.lora")
    save_config(model.Config.from_name(name, **sizes, **options), save)
    (save / "hyperparameters.yaml").write_text(yaml.dump(adapter | {"checkpoint_dir": "base"}))


def mlx(run, variant):
    import mlx.core as mx
    import numpy as np
    from mlx_lm import lora, utils

    def note(model):
        model.set_dtype(mx.float32)
        model.eval()
        note_losses(torch.tensor(np.array(model(mx.array(IDS.tolist())))), run)

    if variant in ("lora", "dora", "full", "expert-lora"):
        base = {"lora": "mlx-mixed", "expert-lora": "mlx-moe"}.get(variant, "mlx-float")
        model, _ = utils.load_model(run.with_name(base))
        parameters = {"rank": 2, "dropout": 0.0, "scale": 20.0}
        if variant == "lora":
            parameters["keys"] = ["self_attn.q_proj", "mlp.up_proj", "model.embed_tokens"]
        settings = {"model": "base", "adapter_path": run.name, "lora_parameters": parameters}
        settings |= {"fine_tune_type": variant.removeprefix("expert-"), "num_layers": 1}
        settings |= {"iters": 2, "save_every": 2, "batch_size": 1, "learning_rate": 0.01}
        text = mock.MagicMock(process=lambda ids: (ids, 0), __len__=lambda _: 1)
        text.__getitem__.return_value = IDS[0].tolist()
        model.set_dtype(mx.float32)
        with contextlib.chdir(run.parent):
            lora.train_model(SimpleNamespace(**lora.CONFIG_DEFAULTS | settings), model, text, text)
        (run / "adapters.safetensors").unlink()  # A copy of the last step.
        return note(model)

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    if variant == "moe":
        experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        config = config_of("qwen3_moe", **sizes, **experts, tie_word_embeddings=True)
    else:
        config = config_of("llama", **sizes, tie_word_embeddings=True)
    original = transformers.AutoModelForCausalLM.from_config(config)
    prepare(original, lambda ids: original(ids).logits, run)
    with tempfile.TemporaryDirectory() as scratch:
        original.bfloat16().save_pretrained(scratch)
        as_published = {"num_experts": 3, "rope_theta": 10_000} if variant == "moe" else {}
        model, stated = utils.load_model(Path(scratch), model_config=as_published)
    schemes = [{"bits": bits, "group_size": 32, "mode": "affine"} for bits in (2, 3, 5, 6, 8)]
    schemes += [{"bits": 4, "group_size": 32, "mode": "mxfp4"}]
    schemes += [{"bits": 4, "group_size": 16, "mode": "nvfp4"}]
    schemes += [{"bits": 8, "group_size": 32, "mode": "mxfp8"}]
    if variant != "float":
        choose = (lambda *_: schemes.pop(0)) if variant == "mixed" else (lambda *_: True)
        model, stated = utils.quantize_model(model, stated, 32, 4, quant_predicate=choose)
    utils.save_model(run, model)
    utils.save_config(stated, run / "config.json")
    return note(model)


VARIANTS = {
    verl: "fsdp2 fsdp1 replicas lora",
    megatron: "llama qwen2 moe",
    torchtitan: "llama moe",
    olmo: "llama qwen3 olmo2 olmo3",
    litgpt: "llama qwen2 olmo2 mixtral pythia lora",
    mlx: "float mixed moe lora dora full expert-lora",
}

if __name__ == "__main__":
    (write,) = (each for each in VARIANTS if each.__name__ == sys.argv[1])
    os.chdir(Path(__file__).parent)
    for chosen in sys.argv[2:] or VARIANTS[write].split():
        shutil.rmtree(folder := Path(f"{write.__name__}-{chosen}"), ignore_errors=True)
        write(folder, chosen)
