//! The tokens and sequences of one step.

use tailrace_mlx::Array;

use crate::{BatchSequence, HiddenStates, KvCache, Uncommitted};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// This row of [`Batch::last_sampled`]. If that is [`crate::NO_TOKEN`], any row of the table is embedded.
    Sampled(usize),
}

/// The steps that one CUDA graph can stand for, if they have about as many rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GraphKind {
    /// Each sequence has one token.
    Decode,
    /// The rows are divided among sequences in any way, as they are when some have drafts.
    Ragged,
}

/// A ragged batch: the sequences' tokens lie one after another.
pub struct Batch<'a> {
    pub cache: &'a mut KvCache,
    pub sequences: Vec<BatchSequence>,
    /// Empty when the input is not text.
    pub tokens: Vec<Token>,
    /// Time, row and column of each token. They are equal for text.
    pub positions: Vec<[i32; 3]>,
    /// What `sample` returned in the step before.
    pub last_sampled: Option<Array>,
    /// Lets CUDA capture the step as a graph, and replay that for later steps of its [`GraphKind`] on this KV cache.
    ///
    /// The step must call no stock op, which is checked. It should also call the same ops with the same weights every
    /// time, and give a result for each token. If it does not, the result is the captured step's, which is wrong but
    /// safe: a graph keeps its weights alive, and each replay checks the tokens and the KV cache.
    pub allow_cuda_graph: bool,
    /// What the recurrent ops leave for [`crate::Ops::commit`].
    pub uncommitted: Uncommitted,
    /// A second result of the step, with a row for each token. A replay sets it as the captured step did.
    pub hidden_states: Option<HiddenStates>,
}

impl<'a> Batch<'a> {
    pub fn new(cache: &'a mut KvCache) -> Self {
        Self {
            cache,
            sequences: Vec::new(),
            tokens: Vec::new(),
            positions: Vec::new(),
            last_sampled: None,
            allow_cuda_graph: false,
            uncommitted: Uncommitted::default(),
            hidden_states: None,
        }
    }

    pub fn token_count(&self) -> usize {
        self.positions.len()
    }

    pub fn has_adapters(&self) -> bool {
        self.sequences.iter().any(|sequence| sequence.adapter.is_some())
    }

    pub(crate) fn graph_kind(&self) -> GraphKind {
        let decodes = |sequence: &BatchSequence| sequence.rows.len() == 1 && !sequence.has_drafts;
        if self.sequences.iter().all(decodes) { GraphKind::Decode } else { GraphKind::Ragged }
    }
}
