//! Which drafter a model gets, and the memory that it takes.

use std::sync::Arc;

use anyhow::{Context, Result};
use tailrace_engine::Drafting;
use tailrace_models::{Checkpoint, LoadOptions, LoadedModel, ModelSpec, dry_run};
use tailrace_ops::{GraphKind, LayerCacheSpec, Ops};
use tailrace_types::logit_rows;

use crate::Settings;

/// A recurrent draft model has states for this many sequences, and sits out a larger batch.
pub(super) const DRAFT_SLOTS: usize = 8;
/// A draft model's steps of up to this many rows are CUDA graphs. Drafting seldom pays in a larger batch.
pub(super) const DRAFT_GRAPH_ROWS: usize = 16;

#[derive(Clone, Default)]
pub enum Speculation {
    #[default]
    Off,
    /// Lookup, and the checkpoint's head if it has one that fits.
    Auto,
    /// Lookup, and this model, whose tokens must mean the same.
    DraftModel(Arc<Checkpoint>),
}

impl std::fmt::Debug for Speculation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Off => "Off",
            Self::Auto => "Auto",
            Self::DraftModel(_) => "DraftModel",
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DrafterKind {
    #[default]
    Off,
    Lookup,
    Model,
    Head,
}

/// In bytes, beyond what the model takes by itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct DrafterPlan {
    pub kind: DrafterKind,
    pub weights: usize,
    /// Its keys and values for each of the pool's full blocks.
    pub block_bytes: usize,
    /// A draft model's recurrent states, or a head's activations.
    pub scratch: usize,
    /// Not in bytes: a draft model's layers, times the sizes of its CUDA graphs.
    pub graph_layers: usize,
}

impl DrafterKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Lookup => "lookup",
            Self::Model => "draft model",
            Self::Head => "mtp head",
        }
    }

    pub(crate) fn drafting(self) -> Drafting {
        match self {
            Self::Off => Drafting::Off,
            Self::Lookup => Drafting::Lookup,
            Self::Model | Self::Head => Drafting::Model,
        }
    }
}

impl DrafterPlan {
    /// What the settings ask for, without a head.
    pub(crate) fn new(settings: &Settings, ops: &Ops) -> Result<Self> {
        let checkpoint = match &settings.speculation {
            Speculation::Off => return Ok(Self::default()),
            Speculation::Auto => return Ok(Self { kind: DrafterKind::Lookup, ..Self::default() }),
            Speculation::DraftModel(checkpoint) => checkpoint,
        };
        let dry_model = dry_run(checkpoint, ops, &draft_options(settings)).context("cannot use the draft model")?;
        let cache = LayerCacheSpec::total(&unwindowed(dry_model.model.spec()), settings.kv_format(), ops);
        let graphs = [GraphKind::Decode, GraphKind::Ragged].map(|kind| ops.graph_sizes(kind, DRAFT_GRAPH_ROWS).len());
        Ok(Self {
            kind: DrafterKind::Model,
            weights: dry_model.footprint.weights(None),
            block_bytes: cache.full_block_bytes,
            scratch: DRAFT_SLOTS * cache.recurrent_bytes,
            graph_layers: graphs.iter().sum::<usize>() * dry_model.model.spec().layers.len(),
        })
    }

    /// The checkpoint's head, if it has one that `auto` may use. `without` is its dry run without the head.
    pub(crate) fn head(checkpoint: &Checkpoint, without: &LoadedModel, settings: &Settings, ops: &Ops) -> Option<Self> {
        if !matches!(settings.speculation, Speculation::Auto) {
            return None;
        }
        let with = dry_run(checkpoint, ops, &LoadOptions { mtp_head: true, ..settings.load_options() })
            .inspect_err(|error| tracing::info!("the checkpoint's mtp head is left out: {error:#}"))
            .ok()
            .filter(|with| with.model.mtp_head().is_some())?;
        let spec = with.model.spec();
        let own_layers = &spec.layers[without.model.spec().layers.len()..];
        Some(Self {
            kind: DrafterKind::Head,
            weights: with.footprint.weights(None) - without.footprint.weights(None),
            block_bytes: LayerCacheSpec::total(own_layers, settings.kv_format(), ops).full_block_bytes,
            // The hidden states, and the head's two inputs apart and joined.
            scratch: settings.prefill_chunk_size * 5 * spec.hidden_size * ops.activation_dtype().size(),
            graph_layers: 0,
        })
    }

    /// The rows of the CUDA graphs that verify drafts, largest first.
    pub(crate) fn verifying_graphs(&self, settings: &Settings, ops: &Ops, max_sequences: usize) -> Vec<usize> {
        let most_rows = logit_rows(max_sequences).min(settings.prefill_chunk_size);
        ops.graph_sizes(GraphKind::Ragged, if self.kind == DrafterKind::Off { 0 } else { most_rows })
    }

    /// The values that a verifying step keeps for each of its tokens, until it is known which to commit. A recurrent
    /// layer's ops have no more than three inputs as wide as its convolution.
    pub(crate) fn kept_per_token(&self, model: &ModelSpec) -> usize {
        let kept = |layer: &LayerCacheSpec| match layer {
            LayerCacheSpec::Recurrent { conv: [_, channels], .. } if self.kind != DrafterKind::Off => 3 * channels,
            _ => 0,
        };
        model.layers.iter().map(kept).sum()
    }
}

pub(super) fn draft_options(settings: &Settings) -> LoadOptions {
    LoadOptions { text_only: true, expert_slots: None, ..settings.load_options() }
}

/// A draft model's layers all go by the table of full blocks, which every model has.
pub(super) fn unwindowed(model: &ModelSpec) -> Vec<LayerCacheSpec> {
    model.layers.iter().map(|layer| layer.clone().within(0)).collect()
}
