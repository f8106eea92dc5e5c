//! nomic-bert: BERT with RoPE, a gated MLP and no biases.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Activation, Attention};

use super::{
    embeddings::{Embeddings, table},
    encoder::Body,
    head::Pooling,
    post_norm::{AttentionKind, NormedOutput, PostNormAttention, PostNormMlp, body, hparams, layer_norm},
};
use crate::{
    Config,
    layers::{Layer, Rotary},
    weights::Weights,
};

/// Options of Nomic's own code that transformers' model lacks.
const UNSUPPORTED: [&str; 8] = [
    "causal",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "parallel_block",
    "prenorm",
    "qkv_proj_bias",
    "rotary_emb_interleaved",
    "use_rms_norm",
];

pub(super) fn build(config: &Config, root: &Weights, classifies: bool) -> Result<Body> {
    ensure!(!classifies, "a model of this family can embed, but not rerank");
    ensure!(config.or("moe_every_n_layers", 0)? == 0, "experts are not supported in this family");
    for key in UNSUPPORTED {
        ensure!(!config.flag(key)?, "`{key}` is not supported in this family");
    }
    ensure!(config.or("rotary_emb_fraction", 1.0)? == 1.0, "`rotary_emb_fraction` must be 1");
    ensure!(config.or("activation_function", "swiglu".to_owned())? == "swiglu", "`activation_function` must be swiglu");
    config.expect_silu("hidden_act")?;
    let hparams = hparams(config)?;
    let hidden = hparams.hidden;
    let inner = config.size(config.spelling(&["intermediate_size", "n_inner"]))?;
    let theta: f64 = config.or("rotary_emb_base", 1000.0)?;
    let rotary = Rotary::read(&config.with_defaults(json!({ "rope_theta": theta })), hparams.head_dim)?;
    let spec = Attention { causal: false, ..hparams.attention(Some(&rotary.upload(root.loader.ops))) };

    let body = body(root, &["bert", "nomic_bert"]);
    [body.at("pooler"), root.at("cls")].iter().for_each(Weights::ignore);
    let token_types = config.optional_size("type_vocab_size")?.unwrap_or(2);
    let embeddings = Embeddings {
        token_types: Some(table(&body.at("embeddings.token_type_embeddings"), [token_types, hidden])?),
        norm: Some(layer_norm(&hparams, &body.at("emb_ln"))?),
        ..Embeddings::load(&body.at("embeddings.word_embeddings"), [config.size("vocab_size")?, hidden])?
    };
    let layer = |index| {
        let layer = body.at("encoder.layers").at(index);
        let attention = PostNormAttention {
            qkv: layer.at("attn.Wqkv").linear(3 * hidden, hidden, false)?,
            kind: AttentionKind::Pooled(spec.clone().into()),
            output: NormedOutput::load(&hparams, [layer.at("attn.out_proj"), layer.at("norm1")], hidden, false)?,
        };
        let mlp = PostNormMlp {
            up: layer.at("mlp").joined(&[("fc12", inner), ("fc11", inner)], hidden, false)?,
            activation: Activation::Silu,
            gated: true,
            output: NormedOutput::load(&hparams, [layer.at("mlp.fc2"), layer.at("norm2")], inner, false)?,
        };
        Ok(Layer::new(attention, mlp))
    };
    let layers = config.size(config.spelling(&["num_hidden_layers", "n_layer"]))?;
    // Past the trained length, Nomic's code rescales RoPE for each batch.
    let positions = config.optional_size(config.spelling(&["max_trained_positions", "max_position_embeddings"]))?;
    Ok(Body {
        hidden,
        positions: positions.unwrap_or(2048),
        embeddings,
        layers: (0..layers).map(layer).collect::<Result<_>>()?,
        norm: None,
        pooling: Pooling::Mean,
        classifier: None,
    })
}
