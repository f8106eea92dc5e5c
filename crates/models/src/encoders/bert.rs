//! BERT, and RoBERTa with its descendants, which differ in their positions and in the names of their classifier.

use anyhow::{Result, ensure};
use tailrace_types::TokenId;

use super::{
    embeddings::{Embeddings, table},
    encoder::Body,
    head::{Head, Pooling, Step},
    post_norm::{AttentionKind, NormedOutput, PostNormAttention, PostNormMlp, body, hparams, layer_norm},
};
use crate::{Config, layers::Layer, weights::Weights};

pub(super) const ROBERTA_CLASSIFIER: [&str; 2] = ["classifier.dense", "classifier.out_proj"];

/// What tells apart the families that share BERT's layers.
pub(super) struct Variant<'a> {
    pub body: Weights<'a>,
    /// See [`Embeddings::pad_token`].
    pub pad_token: Option<TokenId>,
    pub token_types: Option<usize>,
    pub attention: AttentionKind,
    /// Under a layer's `attention`: queries, keys, values, output and norm.
    pub attention_names: [&'static str; 5],
    /// Under the root: the two matrices of the classifier, if it is wanted.
    pub classifier: Option<[&'static str; 2]>,
}

pub(super) fn build(config: &Config, root: &Weights, classifies: bool) -> Result<Body> {
    let classifier = classifies.then_some(["bert.pooler.dense", "classifier"]);
    Variant { classifier, ..Variant::bert(config, body(root, &["bert"]))? }.build(config, root)
}

pub(super) fn build_roberta(config: &Config, root: &Weights, classifies: bool) -> Result<Body> {
    let pad_token = Some(config.or("pad_token_id", 1)?);
    let classifier = classifies.then_some(ROBERTA_CLASSIFIER);
    Variant { pad_token, classifier, ..Variant::bert(config, body(root, &["roberta"]))? }.build(config, root)
}

impl<'a> Variant<'a> {
    fn bert(config: &Config, body: Weights<'a>) -> Result<Self> {
        let positions: String = config.or("position_embedding_type", "absolute".into())?;
        ensure!(positions == "absolute", "`position_embedding_type` is {positions:?}; only absolute is supported");
        ensure!(!config.flag("is_decoder")?, "`is_decoder` is not supported in this family");
        Ok(Self {
            pad_token: None,
            token_types: Some(config.optional_size("type_vocab_size")?.unwrap_or(2)),
            attention: AttentionKind::plain(&hparams(config)?, config.size("max_position_embeddings")?),
            attention_names: ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"],
            classifier: None,
            body,
        })
    }

    pub fn build(self, config: &Config, root: &Weights) -> Result<Body> {
        let hparams = hparams(config)?;
        let hidden = hparams.hidden;
        let inner = config.size("intermediate_size")?;
        let positions = config.size("max_position_embeddings")?;
        [self.body.at("pooler"), root.at("cls"), root.at("lm_head")].iter().for_each(Weights::ignore);
        let tables = self.body.at("embeddings");
        let token_types = self.token_types.map(|types| table(&tables.at("token_type_embeddings"), [types, hidden]));
        let embeddings = Embeddings {
            positions: Some(table(&tables.at("position_embeddings"), [positions, hidden])?),
            pad_token: self.pad_token,
            token_types: token_types.transpose()?,
            norm: Some(layer_norm(&hparams, &tables.at("LayerNorm"))?),
            ..Embeddings::load(&tables.at("word_embeddings"), [config.size("vocab_size")?, hidden])?
        };
        let [query, key, value, output, norm] = self.attention_names;
        let layer = |index| {
            let layer = self.body.at("encoder.layer").at(index);
            let weights = layer.at("attention");
            let attention = PostNormAttention {
                qkv: weights.joined(&[query, key, value].map(|name| (name, hidden)), hidden, true)?,
                kind: self.attention.clone(),
                output: NormedOutput::load(&hparams, [weights.at(output), weights.at(norm)], hidden, true)?,
            };
            let output = [layer.at("output.dense"), layer.at("output.LayerNorm")];
            let mlp = PostNormMlp {
                up: layer.at("intermediate.dense").linear(inner, hidden, true)?,
                activation: hparams.activation,
                gated: false,
                output: NormedOutput::load(&hparams, output, inner, true)?,
            };
            Ok(Layer::new(attention, mlp))
        };
        Ok(Body {
            hidden,
            positions: positions.saturating_sub(self.pad_token.map_or(0, |pad| pad as usize + 1)),
            embeddings,
            layers: (0..config.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            norm: None,
            pooling: Pooling::Mean,
            classifier: self.classifier.map(|names| classifier(names.map(|it| root.at(it)), hidden)).transpose()?,
        })
    }
}

fn classifier([dense, output]: [Weights; 2], hidden: usize) -> Result<Head> {
    let labels = output.at("bias").shape().map_or(1, |shape| shape.iter().product());
    ensure!(labels == 1, "it is a classifier with {labels} labels, but a reranker has one");
    let dense = Step::dense(&dense, hidden, hidden, true)?;
    Ok(Head::new(Pooling::Cls, vec![dense, Step::Activation(f32::tanh), Step::dense(&output, 1, hidden, true)?]))
}
