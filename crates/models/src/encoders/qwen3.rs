//! Qwen3-Embedding and Qwen3-Reranker: Qwen3's layers, read at the last token.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tailrace_ops::Attention;

use super::{
    embeddings::Embeddings,
    encoder::Body,
    head::{Head, Pooling, Step},
    modules::Modules,
};
use crate::{
    Config,
    layers::{Biases, Layer, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

pub(super) fn build(config: &Config, root: &Weights, classifies: bool) -> Result<Body> {
    ensure!(!config.flag("use_sliding_window")?, "`use_sliding_window` is not supported in an encoder");
    let config = config.with_defaults(json!({ "head_dim": 128, "max_position_embeddings": 32_768 }));
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    text.lm_head.ignore();
    let spec = Attention { causal: config.or("is_causal", true)?, ..text.attention(Some(&text.rope()?)) };
    let biases = Biases::all(config.flag("attention_bias")?);
    let layer = |index| {
        let layer = text.body.at("layers").at(index);
        let spec = text.with_head_norms(spec.clone(), &layer.at("self_attn"), ["q_norm", "k_norm"])?;
        Ok(Layer::new(SelfAttention::load(&text, &layer, spec, biases)?, text.mlp(&layer, false)?))
    };
    let score = classifies.then(|| score(&text, root)).transpose()?;
    Ok(Body {
        hidden: text.hidden,
        positions: Rotary::context_length(&config)?,
        embeddings: Embeddings::load(&text.body.at("embed_tokens"), [text.vocab_size, text.hidden])?,
        layers: (0..text.layers).map(layer).collect::<Result<_>>()?,
        norm: Some(text.norm(&text.body.at("norm"))?),
        pooling: if spec.causal { Pooling::LastToken } else { Pooling::Mean },
        classifier: score.map(|score| Head::new(Pooling::LastToken, vec![score])),
    })
}

/// The logit of "yes" less that of "no", which needs only two rows of the LM head. Some copies store that as `score`.
fn score(text: &TextBuilder, root: &Weights) -> Result<Step> {
    if root.at("score").exists() {
        return Step::dense(&root.at("score"), 1, text.hidden, false);
    }
    let checkpoint = root.loader.checkpoint;
    let (yes, no) = match Modules::read(checkpoint)?.config("LogitScore")? {
        Some(module) => (module.get("true_token_id")?, module.optional("false_token_id")?),
        None => answers(&checkpoint.folder.join("tokenizer.json")).context("cannot find the tokens yes and no")?,
    };
    let lm_head = if text.lm_head.exists() { text.lm_head.clone() } else { text.body.at("embed_tokens") };
    let rows = lm_head.rows(&[text.vocab_size, text.hidden])?;
    let mut weight = vec![0.0; text.hidden];
    for (token, sign) in [(yes, 1.0)].into_iter().chain(no.map(|no| (no, -1.0))) {
        ensure!(token < text.vocab_size, "the token {token} that it scores is outside the vocabulary");
        if !root.loader.is_dry_run {
            weight.iter_mut().zip(rows.slice(token, 1).read_floats()?).for_each(|(sum, value)| *sum += sign * value);
        }
    }
    Ok(Step::Dense { weight, bias: vec![0.0] })
}

fn answers(tokenizer: &Path) -> Result<(usize, Option<usize>)> {
    #[derive(Deserialize)]
    struct Tokenizer {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        vocab: Answers,
    }
    #[derive(Deserialize)]
    struct Answers {
        yes: usize,
        no: usize,
    }
    let Answers { yes, no } = serde_json::from_slice::<Tokenizer>(&fs::read(tokenizer)?)?.model.vocab;
    Ok((yes, Some(no)))
}
