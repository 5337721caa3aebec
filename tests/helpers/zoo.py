"""Tiny random models of many architectures."""

import torch
import transformers

from . import tiny

HEADS = {
    "glue": transformers.AutoModelForSequenceClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
    "clm": transformers.AutoModelForCausalLM,
}
# Each config takes those of these that it has.
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("pooler_hidden_size", "true_hidden_size", "intra_bottleneck_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "d_inner", "hidden_dim", "ffn_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "d_head"), 16),
    **dict.fromkeys(("num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 130),
    **dict.fromkeys(("initializer_range", "init_std"), 0.1),
    "num_experts_per_tok": 2,
}
LOCAL = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_d_state": 4, "use_mamba_kernels": False}

# The scripts that suit each model type, and what its config needs beside SMALL.
ENCODERS = {
    "albert": {},
    "bert": {},
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "convbert": {},
    "deberta-v2": {},
    "distilbert": {},
    "electra": {},
    "fnet": {},
    "longformer": {"attention_window": 4},
    "mobilebert": {},
    "modernbert": {"local_attention": 6},
    "mpnet": {},
    "roberta": {},
    "roformer": {},
    "xlm-roberta": {},
    "xlnet": {},
    "bart": {},
    "t5": {"decoder_start_token_id": 0},
}
DECODERS = {
    "bloom": ("glue qa clm", {}),
    "falcon": ("glue qa clm", {}),
    "gemma2": ("glue clm", LOCAL),
    "gemma3_text": ("glue clm", LOCAL),
    "gpt2": ("glue qa clm", {}),
    "gpt_neox": ("glue qa clm", {}),
    "jamba": ("glue clm", MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "lfm2": ("clm", {"layer_types": ["conv", "full_attention"]}),
    "llama": ("glue qa clm", {}),
    "mamba": ("clm", {"state_size": 4}),
    "mamba2": ("clm", {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 8}),
    "mistral": ("glue qa clm", {"sliding_window": 6}),
    "mixtral": ("glue qa clm", {}),
    "olmo2": ("clm", {}),
    "opt": ("glue qa clm", {}),
    "phi3": ("glue clm", {}),
    "qwen2": ("glue qa clm", {}),
    "qwen3": ("glue qa clm", {}),
    "qwen3_moe": ("glue qa clm", {}),
}
PAIRS = [(kind, task) for kind in ENCODERS for task in ("glue", "qa")]
PAIRS += [(kind, task) for kind, (tasks, _) in DECODERS.items() for task in tasks.split()]


def tokenizer(kind):
    if kind == "qwen2":  # its tokenizer class would add a token of its own for these
        made = tiny.byte_level()
        made.pad_token = made.unk_token = made.eos_token
        return made
    if kind in DECODERS:
        return tiny.byte_level()
    if kind not in ("bert", "albert", "electra", "convbert", "mobilebert"):
        return tiny.sentencepiece()
    made = tiny.wordpiece()
    made.model_input_names = made.init_kwargs["model_input_names"] = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    return made


def config(kind, **settings):
    words, usual = tokenizer(kind), transformers.AutoConfig.for_model(kind).to_dict()
    ours = {name: value for name, value in SMALL.items() if name in usual}
    ours |= {name: 0.0 for name, value in usual.items() if "drop" in name and isinstance(value, float)}
    ends = {"bos_token_id": words.cls_token_id or 0, "eos_token_id": words.sep_token_id or 0}
    ours |= {"vocab_size": len(words), "pad_token_id": words.pad_token_id, **ends}
    ours |= {name: getattr(words, name) for name in ("sep_token_id", "cls_token_id") if name in usual}
    own = DECODERS[kind][1] if kind in DECODERS else ENCODERS[kind]
    return transformers.AutoConfig.for_model(kind, **ours | own | settings)


def save(folder, kind, task, **settings):
    """A model with the task's head or, with no task, a bare backbone."""
    torch.manual_seed(0)
    labels = {"id2label": {0: "negative", 1: "positive"}} if task == "glue" else {}
    HEADS.get(task, transformers.AutoModel).from_config(config(kind, **labels | settings)).save_pretrained(
        folder
    )
    tokenizer(kind).save_pretrained(folder)
    return folder
