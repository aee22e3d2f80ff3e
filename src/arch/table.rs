//! One row for each architecture: how it differs from Llama.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norm {
    Rms,
    /// Checkpoints store the weight less one; GGUF files store the weight.
    RmsFromOne,
    /// Subtracts the mean and adds a bias.
    Layer,
}

#[derive(Debug)]
pub struct Architecture {
    /// Values of `model_type` in `config.json`. There are none if scruple can only quantize its GGUF files.
    pub model_types: &'static [&'static str],
    /// The value of `general.architecture`.
    pub gguf: &'static str,
    /// What transformers assumes for keys that a configuration leaves out, as a JSON object.
    pub(super) defaults: &'static str,
    pub norm: Norm,
    /// GGUF files pair neighbouring query and key dimensions for rotation, not those half a head apart.
    pub interleaves_rope: bool,
    /// Each head's query and key are normalized.
    pub head_norms: bool,
    /// The outputs of attention and feed-forward are normalized too.
    pub output_norms: bool,
    /// The query projection also gives a gate for each head's output.
    pub gated_attention: bool,
    /// Embeddings are multiplied by the root of the width.
    pub scales_embedding: bool,
    /// GPT-2's shape: learned positions, one projection for query, key and value, and no gate.
    pub classic: bool,
    pub takes_mtp_head: bool,
    /// GGUF's name for the norm before the feed-forward block.
    pub ffn_norm: &'static str,
    /// Its models are trained with quantization in the loop, and so take lower floors.
    pub is_qat: bool,
}

const LLAMA: Architecture = Architecture {
    model_types: &["llama"],
    gguf: "llama",
    defaults: "{}",
    norm: Norm::Rms,
    interleaves_rope: true,
    head_norms: false,
    output_norms: false,
    gated_attention: false,
    scales_embedding: false,
    classic: false,
    takes_mtp_head: false,
    ffn_norm: "ffn_norm",
    is_qat: false,
};

const QWEN2: Architecture = Architecture {
    model_types: &["qwen2"],
    gguf: "qwen2",
    defaults: r#"{"qkv_bias": true, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}"#,
    interleaves_rope: false,
    ..LLAMA
};

const GEMMA: Architecture = Architecture {
    model_types: &["gemma"],
    gguf: "gemma",
    defaults: r#"{"hidden_act": "gelu_pytorch_tanh", "head_dim": 256, "tie_word_embeddings": true}"#,
    norm: Norm::RmsFromOne,
    interleaves_rope: false,
    scales_embedding: true,
    ..LLAMA
};

const fn quantized_only(gguf: &'static str) -> Architecture {
    Architecture { model_types: &[], gguf, ..LLAMA }
}

static TABLE: &[Architecture] = &[
    LLAMA,
    Architecture {
        model_types: &["mistral"],
        defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8}"#,
        ..LLAMA
    },
    Architecture { model_types: &["granite"], gguf: "granite", defaults: r#"{"attention_multiplier": 1}"#, ..LLAMA },
    QWEN2,
    Architecture {
        model_types: &["qwen3"],
        gguf: "qwen3",
        defaults: r#"{"head_dim": 128, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}"#,
        head_norms: true,
        ..QWEN2
    },
    Architecture {
        model_types: &["qwen3_5", "qwen3_5_text"],
        gguf: "qwen35",
        defaults: r#"{"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32}"#,
        norm: Norm::RmsFromOne,
        head_norms: true,
        gated_attention: true,
        takes_mtp_head: true,
        ffn_norm: "post_attention_norm",
        ..QWEN2
    },
    GEMMA,
    Architecture {
        model_types: &["gemma2"],
        gguf: "gemma2",
        defaults: r#"{"hidden_act": "gelu_pytorch_tanh", "head_dim": 256, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30}"#,
        output_norms: true,
        ..GEMMA
    },
    Architecture {
        model_types: &["gemma3", "gemma3_text"],
        gguf: "gemma3",
        defaults: r#"{"hidden_act": "gelu_pytorch_tanh", "head_dim": 256, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1000000, "rope_local_base_freq": 10000, "vocab_size": 262208,
            "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072}"#,
        head_norms: true,
        output_norms: true,
        ..GEMMA
    },
    Architecture {
        model_types: &["gpt2"],
        gguf: "gpt2",
        defaults: r#"{"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
            "max_position_embeddings": 1024, "attention_bias": true, "mlp_bias": true}"#,
        norm: Norm::Layer,
        interleaves_rope: false,
        classic: true,
        ..LLAMA
    },
    Architecture { is_qat: true, ..quantized_only("gemma4") },
    quantized_only("mellum2"),
    quantized_only("bailingmoe3"),
    quantized_only("spark2_5"),
    quantized_only("k2_horizon"),
];

impl Architecture {
    fn runnable() -> impl Iterator<Item = &'static Self> {
        TABLE.iter().filter(|row| !row.model_types.is_empty())
    }

    /// One that the forward pass covers.
    pub fn named(name: &str, in_gguf: bool) -> Option<&'static Self> {
        Self::runnable().find(|row| if in_gguf { row.gguf == name } else { row.model_types.contains(&name) })
    }

    pub fn row_for_gguf(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|row| row.gguf == name.replace('-', "_") || (name, row.gguf) == ("mellum", "mellum2"))
    }

    pub fn all_names() -> String {
        Self::runnable().map(|row| row.model_types[0]).collect::<Vec<_>>().join(", ")
    }
}
