//! LongRoPE, whose frequencies and scale depend on whether a sequence has outgrown the original context.

use std::rc::Rc;

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::Rope;

use super::{Rotary, TextBuilder};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// The rotation of a family that may use LongRoPE, and the lengths that go with it.
pub struct Positions {
    pub rope: Rc<Rope>,
    pub context_length: usize,
    /// LongRoPE's original context.
    pub short_context: Option<usize>,
}

impl Positions {
    pub fn plain(text: &TextBuilder) -> Result<Self> {
        Ok(Self { rope: text.rope()?, context_length: Rotary::context_length(&text.config)?, short_context: None })
    }

    /// `scale_keys` name the short and the long scale, in a family that has its own. If no sequence can outgrow the
    /// original context, it has the short frequencies only.
    pub fn long_rope(text: &TextBuilder, original: usize, scale_keys: Option<[&str; 2]>) -> Result<Self> {
        let parameters = Rotary::parameters(&text.config)?;
        let width = (text.head_dim as f64 * parameters.or("partial_rotary_factor", 1.0)?) as usize;
        ensure!(width <= text.head_dim, "`partial_rotary_factor` cannot be more than 1");
        let rotary = |index: usize| {
            let key = ["short_factor", "long_factor"][index];
            let factors: Vec<f64> = parameters.get(key)?;
            ensure!(factors.len() == width / 2, "`{key}` must have {} entries", width / 2);
            let scale = scale_keys.map(|keys| parameters.optional::<f64>(keys[index])).transpose()?.flatten();
            let overrides = json!({ "rope_type": "longrope", "short_factor": factors, "short_mscale": scale, ORIGINAL_LENGTH: original });
            Rotary::over(&parameters.with(overrides), width)
        };
        let ops = text.body.loader.ops;
        let short = rotary(0)?;
        let declared = text.config.size("max_position_embeddings")?;
        let longest = text.body.loader.options.longest_sequence;
        if longest.map_or(declared, |longest| longest.min(declared)) <= original {
            return Ok(Self {
                rope: short.upload(ops),
                context_length: declared.min(original),
                short_context: Some(original),
            });
        }
        let long = rotary(1)?;
        let mut rope = ops.rope(&long.frequencies, &long.axes, 0, false, long.scale);
        rope.short_frequencies = Some(ops.upload(&short.frequencies, &[short.frequencies.len()]));
        rope.short_scale = short.scale;
        Ok(Self { rope: Rc::new(rope), context_length: declared, short_context: Some(original) })
    }
}
