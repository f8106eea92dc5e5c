//! Qwen4: Qwen3.5's mixers over several residual streams, with sparse attention.

use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tailrace_ops::{
    AroundNorm, Attention, Fused, HiddenStates, Indexer, LayerCacheSpec, Linear, Projections, Rope, Streams,
};

use super::qwen3_5::{delta_input, gated_projections, stores_norms_whole};
use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Block, DeltaRule, ForwardContext, HyperConnection, Mlp, NormKind, Output, Rotary, TextBuilder, stream_layer,
    },
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "full_attention_interval": 4, "hc_count": 4, "hc_lowrank": 320, "head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "indexer_head_dim": 256, "indexer_n_heads": 16, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_value_head_dim": 128, "max_position_embeddings": 32_768, "num_key_value_heads": 2,
    }));
    let mut text = TextBuilder::new(&config, root, NormKind::RmsOnePlus)?;
    text.has_final_norm = false;
    ensure!(!stores_norms_whole(&text), "Qwen4 cannot be read as MLX's converters save it; fetch the original weights");
    let interval = config.size("full_attention_interval")?;
    let by_interval =
        (1..=text.layers).map(|n| if n.is_multiple_of(interval) { "full_attention" } else { "linear_attention" });
    let kinds = config.or("layer_types", by_interval.map(String::from).collect::<Vec<_>>())?;
    ensure!(kinds.len() >= text.layers, "`layer_types` lists {} of {} layers", kinds.len(), text.layers);
    let rope =
        Rotary::read(&config, text.head_dim)?.with_interleaved_axes(&config, [11, 11, 10])?.upload(root.loader.ops);

    text.decoder(|index, layer| {
        let mixer: Box<dyn Block> = match kinds[index].as_str() {
            "linear_attention" => Box::new(GatedDeltaNet::load(&text, layer)?),
            "full_attention" | "indexed_attention" => Box::new(SparseAttention::load(&text, layer, &rope)?),
            other => {
                bail!("`layer_types` has {other:?}; supported: linear_attention, full_attention, indexed_attention")
            }
        };
        let mlp = Mlp::gated(&text, None, &layer.at("mlp"), config.size("intermediate_size")?, false)?;
        let [before_mixer, before_mlp] =
            ["attn_hyper_connection", "mlp_hyper_connection"].map(|name| HyperConnection::load(&text, &layer.at(name)));
        let last = (index + 1 == text.layers).then(|| text.body.at("hyper_connection_mixer"));
        stream_layer(&text, (before_mixer?, mixer), (before_mlp?, mlp), last.as_ref())
    })
}

struct GatedDeltaNet {
    rule: DeltaRule,
    has_sigmoid_gate: bool,
}

impl GatedDeltaNet {
    fn load(text: &TextBuilder, layer: &Weights) -> Result<Self> {
        let gate = text.config.or("output_gate_type", "silu".to_string())?;
        ensure!(gate == "silu" || gate == "sigmoid", "`output_gate_type` is {gate:?}; supported: silu and sigmoid");
        Ok(Self { rule: DeltaRule::load(text, layer, delta_input)?, has_sigmoid_gate: gate == "sigmoid" })
    }
}

impl Block for GatedDeltaNet {
    fn cache_specs(&self) -> Vec<LayerCacheSpec> {
        vec![self.rule.cache_spec()]
    }

    fn apply(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [y, gate] = self.rule.recur(context, x, None);
        let gate_after = (!self.has_sigmoid_gate).then_some(&gate);
        let mut y = ops.norm(&y, &self.rule.gated_norm, AroundNorm { gate_after, ..AroundNorm::default() });
        if self.has_sigmoid_gate {
            y = ops.streams(&y, Streams::Mix { gates: &gate, width: y.width() });
        }
        self.rule.output.apply(ops, &y, None)
    }
}

struct SparseAttention {
    /// Queries, keys, values and gates.
    input: Linear,
    spec: Attention,
    /// The indexer's queries and its key.
    index_input: Linear,
    indexer: Indexer,
    output: Output,
}

impl SparseAttention {
    fn load(text: &TextBuilder, layer: &Weights, rope: &Rc<Rope>) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("self_attn");
        let dim = config.size("indexer_head_dim")?;
        let group = config.size("indexer_compress_ratio")?;
        let budget = config.size("indexer_budget")?;
        ensure!(config.or("indexer_kv_heads", 1)? == 1, "`indexer_kv_heads` must be 1");
        ensure!(budget.is_multiple_of(group), "`indexer_budget` is not a multiple of `indexer_compress_ratio`");
        ensure!(
            2 * rope.pairs() <= dim,
            "`indexer_head_dim` is less than the {} dimensions that rotate",
            2 * rope.pairs()
        );
        let spec = text.with_head_norms(text.attention(Some(rope)), &weights, ["q_norm", "k_norm"])?;
        let index = weights.at("indexer");
        let [query_norm, key_norm] = ["q_layernorm", "k_layernorm"].map(|name| text.norm_over(&index.at(name), dim));
        Ok(Self {
            input: gated_projections(text, &weights)?,
            index_input: index.at("index_qk_proj").linear(
                (config.size("indexer_n_heads")? + 1) * dim,
                text.hidden,
                false,
            )?,
            indexer: Indexer::new(&spec, [query_norm?, key_norm?], group, budget / group),
            spec,
            output: text.output(&weights.at("o_proj"), text.heads * text.head_dim, config.flag("attention_bias")?)?,
        })
    }
}

impl Block for SparseAttention {
    fn cache_specs(&self) -> Vec<LayerCacheSpec> {
        vec![LayerCacheSpec::of(&self.spec), self.indexer.cache_spec()]
    }

    fn apply(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let [wide, narrow] = [self.spec.heads, self.spec.kv_heads].map(|heads| heads * self.spec.key_dim);
        let [queries, keys, values, gate] =
            ops.linear(x, &self.input, Fused::default()).split([wide, narrow, narrow, wide]);
        let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: Some(&gate) };
        let index = ops.linear(x, &self.index_input, Fused::default());
        self.output.apply(
            ops,
            &ops.attend_sparse(inputs, &self.spec, &index, &self.indexer, context.batch, layer),
            None,
        )
    }
}
