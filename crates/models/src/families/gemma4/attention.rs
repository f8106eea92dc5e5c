//! Gemma 4's attention: normed values, wider heads in full layers, and last layers that reuse earlier keys and values.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tailrace_ops::{AroundNorm, Attention, HiddenStates, ImageMask, LayerCacheSpec, Linear, Norm, Projections};

use crate::{
    layers::{ForwardContext, HParams, Mixer, Output, Rotary, SharedKv, TextBuilder, normed},
    weights::Weights,
};

/// What `per_layer_config` may change.
#[derive(Deserialize, Default, Clone, Copy)]
#[serde(deny_unknown_fields)]
struct Overrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

pub struct AttentionLoader<'a> {
    text: &'a TextBuilder<'a>,
    windows: Vec<Option<usize>>,
    first_shared: usize,
    /// In windowed layers, then in full ones.
    images: [ImageMask; 2],
    /// By window, the last layer so far that has keys of its own.
    producers: RefCell<BTreeMap<Option<usize>, Attention>>,
}

impl<'a> AttentionLoader<'a> {
    pub fn new(text: &'a TextBuilder<'a>, images: [ImageMask; 2]) -> Result<Self> {
        let mut windows = text.windows(|index| !(index + 1).is_multiple_of(6))?;
        // As in transformers, whatever the config says.
        windows[text.layers - 1] = None;
        let first_shared = text.layers.saturating_sub(text.config.or("num_kv_shared_layers", 0)?);
        Ok(Self { text, windows, first_shared, images, producers: RefCell::default() })
    }

    pub fn is_shared(&self, index: usize) -> bool {
        index >= self.first_shared
    }

    /// Layers must be loaded in order.
    pub fn load(&self, index: usize, layer: &Weights) -> Result<Gemma4Attention> {
        let config = &self.text.config;
        let weights = layer.at("self_attn");
        let window = self.windows[index];
        let hparams = self.hparams(index)?;
        let [query_width, kv_width] = [hparams.heads, hparams.kv_heads].map(|heads| heads * hparams.head_dim);
        let mut inputs = vec![("q_proj", query_width)];
        let mut spec = if self.is_shared(index) {
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|name| weights.at(name).ignore());
            let producer = self.producers.borrow().get(&window).filter(|it| it.key_dim == hparams.head_dim).cloned();
            let producer = producer.context("`num_kv_shared_layers` leaves a layer with no earlier one of its kind")?;
            Attention { is_written: true, ..producer }
        } else {
            inputs.push(("k_proj", kv_width));
            if window.is_some() || !config.flag("attention_k_eq_v")? {
                inputs.push(("v_proj", kv_width));
            }
            let rope = self.rotary(window, hparams.head_dim)?.upload(layer.loader.ops);
            let key_norm = Some(hparams.norm_over(&weights.at("k_norm"), hparams.head_dim)?);
            let images = self.images[usize::from(window.is_none())];
            let spec = Attention { window, scale: 1.0, key_norm, images, ..hparams.attention(Some(&rope)) };
            self.producers.borrow_mut().insert(window, spec.clone());
            spec
        };
        spec.query_norm = Some(hparams.norm_over(&weights.at("q_norm"), hparams.head_dim)?);
        let biased = config.flag("attention_bias")?;
        let mut output = hparams.output(&weights.at("o_proj"), query_width, biased)?;
        output.norm = Some(hparams.norm(&layer.at("post_attention_layernorm"))?);
        Ok(Gemma4Attention {
            norm: hparams.norm(&layer.at("input_layernorm"))?,
            input: weights.joined(&inputs, hparams.hidden, biased)?,
            value_norm: hparams.weightless_norm(&weights, hparams.head_dim),
            spec,
            output,
        })
    }

    fn hparams(&self, index: usize) -> Result<HParams> {
        let config = &self.text.config;
        let overrides = match config.optional::<BTreeMap<String, Overrides>>("per_layer_config")? {
            Some(layers) => layers.into_iter().find(|(key, _)| key.parse() == Ok(index)).unwrap_or_default().1,
            None if self.windows[index].is_some() => Overrides::default(),
            None => Overrides {
                head_dim: Some(config.or("global_head_dim", 512)?),
                num_key_value_heads: if config.flag("attention_k_eq_v")? {
                    config.optional("num_global_key_value_heads")?
                } else {
                    None
                },
            },
        };
        let head_dim = overrides.head_dim.unwrap_or(self.text.head_dim);
        let kv_heads = overrides.num_key_value_heads.unwrap_or(self.text.kv_heads);
        let fits = (1..=i32::MAX as usize).contains(&head_dim) && self.text.heads.is_multiple_of(kv_heads);
        ensure!(fits, "layer {index} cannot have {kv_heads} key heads of {head_dim}");
        Ok(HParams { head_dim, kv_heads, ..self.text.hparams })
    }

    fn rotary(&self, window: Option<usize>, head_dim: usize) -> Result<Rotary> {
        let config = &self.text.config;
        let by_kind = config.section("rope_parameters")?.unwrap_or_default().with_defaults(json!({
            "sliding_attention": { "rope_theta": 1e4 },
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        }));
        let kind = if window.is_some() { "sliding_attention" } else { "full_attention" };
        let parameters =
            by_kind.section(kind)?.with_context(|| format!("the config has no `rope_parameters.{kind}`"))?;
        Rotary::over(&parameters.inheriting(config, &["max_position_embeddings"]), head_dim)
    }
}

pub struct Gemma4Attention {
    norm: Norm,
    /// The queries, then keys unless they are shared, then values unless they come from the keys.
    input: Linear,
    value_norm: Norm,
    spec: Attention,
    output: Output,
}

impl Mixer for Gemma4Attention {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        (!self.spec.is_written).then(|| LayerCacheSpec::of(&self.spec))
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer, .. } = *context;
        let mut queries = ops.linear(x, &self.input, normed(&self.norm));
        if !self.spec.is_written {
            let [q, k] = [self.spec.heads, self.spec.kv_heads].map(|heads| heads * self.spec.key_dim);
            let [own_queries, keys, values] = queries.split([q, k, queries.width() - q - k]);
            let values =
                ops.norm(if values.width() > 0 { &values } else { &keys }, &self.value_norm, AroundNorm::default());
            context.shared_kv.insert(self.spec.window, SharedKv { cache_layer, keys, values });
            queries = own_queries;
        }
        let SharedKv { cache_layer, keys, values } = &context.shared_kv[&self.spec.window];
        let inputs = Projections { queries: &queries, keys, values: Some(values), gate: None };
        self.output.add_to(ops, &ops.attend(inputs, &self.spec, context.batch, *cache_layer), x)
    }
}
