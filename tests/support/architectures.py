"""The architectures that the tests cover, as tiny configs with the keys of their hub repos.

Each keeps what sets it apart, at a size where 24 tokens cross every window and RoPE threshold.
"""

# In the order of the model table in the docs.
ARCHITECTURES = {
    "llama3": "Llama 3.2",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3-MoE",
    "qwen3_next": "Qwen3-Next",
    "qwen3_5_text": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5-MoE",
    "qwen3_5": "Qwen3.5, multimodal layout",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "mistral_v1": "Mistral",
    "mixtral": "Mixtral",
    "phi": "Phi-2",
    "phi3": "Phi-3",
    "smollm3": "SmolLM3",
    "lfm2": "LFM2",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "DeepSeek-V3",
    "granite": "Granite",
    "gpt2": "GPT-2",
}
# Dense, two layouts of experts, a recurrent state, shared keys, latent attention and Conv1D.
ONE_OF_EACH_KIND = ["llama3", "mixtral", "gpt_oss", "qwen3_5", "gemma4", "deepseek_v3", "gpt2"]
WINDOW = 8
VOCABULARY = 300

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_COMMON = {**_SIZES, "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False}
_DEEP = {**_COMMON, "num_hidden_layers": 4, "rope_theta": 500.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = {
    **_EXPERTS,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
_GATED_DELTA = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,  # The least that mlx-lm's Metal kernel takes.
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5_TEXT = {
    **_SIZES,
    **_GATED_DELTA,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-6,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_QWEN3_5_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "patch_size": 2,
}

CONFIGS = {
    "llama": {**_COMMON, "rope_theta": 500.0},
    "llama3": {
        **_DEEP,
        "model_type": "llama",
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "qwen2": {**_COMMON, "tie_word_embeddings": True},
    "qwen3": {**_COMMON, "head_dim": 16},
    "qwen3_moe": {**_DEEP, **_QWEN_EXPERTS, "num_hidden_layers": 3, "head_dim": 16},
    "qwen3_next": {
        **_DEEP,
        **_QWEN_EXPERTS,
        **_GATED_DELTA,
        "partial_rotary_factor": 0.25,
        "shared_expert_intermediate_size": 32,
    },
    "qwen3_5_text": {**_QWEN3_5_TEXT, "tie_word_embeddings": False},
    "qwen3_5_moe": {
        "tie_word_embeddings": False,
        "text_config": {
            **_QWEN3_5_TEXT,
            **_EXPERTS,
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": 32,
        },
        "vision_config": _QWEN3_5_VISION,
    },
    "qwen3_5": {
        "tie_word_embeddings": True,
        "text_config": {**_QWEN3_5_TEXT, "tie_word_embeddings": True},
        "vision_config": _QWEN3_5_VISION,
    },
    "gemma2": {**_SIZES, "head_dim": 8, "query_pre_attn_scalar": 8},
    "gemma3": {
        **_SIZES,
        "model_type": "gemma3_text",
        "hidden_size": 64,  # mlx-lm rounds its square root to bfloat16.
        "num_hidden_layers": 4,
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "rms_norm_eps": 1e-6,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "rope_theta": 500.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": {
        "vocab_size": VOCABULARY,  # The hub leaves it out, as mlx-lm's default is the real one.
        "tie_word_embeddings": True,
        "text_config": {
            **_SIZES,
            "model_type": "gemma4_text",
            "num_hidden_layers": 6,  # The last four share keys, so a cut can only come before them.
            "head_dim": 8,
            "global_head_dim": 16,
            "rms_norm_eps": 1e-6,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "final_logit_softcapping": 30.0,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 500.0,
                    "partial_rotary_factor": 0.25,
                },
            },
        },
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
    },
    "mistral": {**_COMMON, "sliding_window": 32},
    "mistral_v1": {**_DEEP, "model_type": "mistral", "sliding_window": WINDOW},
    "mixtral": {**_DEEP, "num_hidden_layers": 3, "num_local_experts": 4, "num_experts_per_tok": 2},
    "phi": {
        **_SIZES,
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "layer_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "tie_word_embeddings": False,
    },
    "phi3": {
        **_DEEP,
        "num_hidden_layers": 3,
        "original_max_position_embeddings": 512,
        "sliding_window": WINDOW,
    },
    "smollm3": {
        **_DEEP,
        "no_rope_layer_interval": 2,
        "no_rope_layers": [1, 0, 1, 0],
        "tie_word_embeddings": True,
    },
    "lfm2": {
        **_SIZES,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_dim": 32,
        "block_ff_dim": 64,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 32,
        "conv_L_cache": 3,
        "conv_bias": True,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    "gpt_oss": {
        **_DEEP,
        "intermediate_size": 32,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "swiglu_limit": 7.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 16,
            "truncate": False,
        },
    },
    "deepseek_v3": {
        **_DEEP,
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "rope_scaling": {
            "type": "yarn",
            "factor": 32.0,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16,
        },
    },
    "granite": {
        **_DEEP,
        "num_hidden_layers": 3,
        "attention_bias": False,
        "mlp_bias": False,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "n_ctx": 512,
        "layer_norm_epsilon": 1e-5,
    },
}

# Overrides that make some of them wide enough for groups of 64.
_WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_MIXTURE = _WIDE | {"moe_intermediate_size": 64}
QUANTIZABLE = {
    "llama3": _WIDE,
    "qwen3_moe": _MIXTURE,
    "qwen3_5_moe": _MIXTURE | {"layer_types": ["linear_attention", "full_attention"]},
    "mixtral": _WIDE,
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 64},
    "gemma3": _WIDE,
    "granite": _WIDE,
    "deepseek_v3": _MIXTURE,
    "gpt2": {"n_embd": 64},
}
