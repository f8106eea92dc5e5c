//! The start of an encoder: the sum of each token's word, position and token type, normalised.

use anyhow::Result;
use tailrace_ops::{AroundNorm, Batch, HiddenStates, Matrix, Norm, Ops};
use tailrace_types::{EncoderInput, TokenId};

use crate::weights::Weights;

pub(super) struct Embeddings {
    pub words: Matrix,
    pub positions: Option<HiddenStates>,
    /// In RoBERTa's scheme this token has its id for a position, and the others are counted from the next one.
    pub pad_token: Option<TokenId>,
    pub token_types: Option<HiddenStates>,
    pub norm: Option<Norm>,
}

impl Embeddings {
    /// With nothing but the words.
    pub fn load(words: &Weights, shape: [usize; 2]) -> Result<Self> {
        words.loader.footprint.borrow_mut().has_floats = !words.is_quantized();
        let words = words.loader.matrices(vec![vec![words.rows(&shape)?]], false)?.remove(0);
        Ok(Self { words, positions: None, pad_token: None, token_types: None, norm: None })
    }

    pub fn embed(&self, ops: &Ops, inputs: &[&EncoderInput], batch: &Batch<'_>) -> HiddenStates {
        let mut x = ops.embed(&self.words, 1.0, batch);
        let mut add = |table: &HiddenStates, rows: Vec<usize>| {
            x = HiddenStates::new(x.to_array() + ops.select_rows(table, &rows).to_array());
        };
        if let Some(table) = &self.token_types {
            // A model with one type gives it to both texts of a pair.
            add(table, inputs.iter().flat_map(|input| token_types(input, table.count() > 1)).collect());
        }
        if let Some(table) = &self.positions {
            add(table, inputs.iter().flat_map(|input| positions(&input.tokens, self.pad_token)).collect());
        }
        self.norm.as_ref().map_or(x.clone(), |norm| ops.norm(&x, norm, AroundNorm::default()))
    }
}

/// A table of positions or token types, as activations.
pub(super) fn table(weights: &Weights, shape: [usize; 2]) -> Result<HiddenStates> {
    let loader = weights.loader;
    let rows = weights.rows(&shape)?;
    let values = if loader.is_dry_run { vec![0.0; shape[0] * shape[1]] } else { rows.read_floats()? };
    Ok(HiddenStates::new(loader.vector(&values, &shape, loader.ops.activation_dtype())))
}

fn token_types(input: &EncoderInput, has_two: bool) -> impl Iterator<Item = usize> {
    let second = input.second_segment.filter(|_| has_two).unwrap_or(usize::MAX);
    (0..input.tokens.len()).map(move |at| usize::from(at >= second))
}

fn positions(tokens: &[TokenId], pad_token: Option<TokenId>) -> impl Iterator<Item = usize> {
    let mut next = pad_token.map_or(0, |pad| pad as usize + 1);
    tokens.iter().map(move |&token| {
        if Some(token) == pad_token {
            return token as usize;
        }
        next += 1;
        next - 1
    })
}
