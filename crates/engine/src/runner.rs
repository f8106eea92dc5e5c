//! What the worker needs of a model.

use tailrace_scheduler::MemoryUse;
use tailrace_types::{Chunk, ModelInfo, Plan, Sampled, Sampling, StepOutput, TokenId};

/// Runs plans on a device. It is made on the worker thread and never leaves it.
///
/// A step is `submit`, `sample`, `wait`. To look ahead, the worker submits step n+1 before it waits for step n, and
/// samples n+1 after that: the device stays busy, yet penalties and constraints see every earlier token.
///
/// After an error, the blocks, recurrent states and encodings that the unfinished steps wrote may hold anything.
/// The runner forgets those steps, though it still carries out all of a failed plan's `FreeEncoding`.
pub trait Runner {
    fn info(&self) -> &ModelInfo;

    /// Carries out the plan's actions and starts its forward pass.
    fn submit(&mut self, plan: &Plan) -> Result<(), StepError>;

    /// Starts sampling tokens for the step last submitted: its chunks' sampled rows, in the plan's order.
    /// Called once for every step, even with no rows, and only when every earlier step has been waited for.
    fn sample(&mut self, rows: &[SampleRow<'_>]) -> Result<(), StepError>;

    /// Whether `wait` would return at once. A CPU has always finished by now, and looking ahead would only delay tokens.
    fn is_ready(&self) -> bool;

    /// Blocks until the step last sampled is done.
    fn wait(&mut self) -> Result<StepOutput, StepError>;

    fn memory(&self) -> MemoryUse;

    fn drafting(&self) -> Drafting {
        Drafting::Off
    }

    /// Has the draft model or head guess one more token for each row, and waits for them. `None` where it has no guess,
    /// as while it catches up with a prompt. No step is in flight, and the rows' plan has no actions.
    fn draft(&mut self, rows: &[DraftRow<'_>]) -> Result<Vec<Option<Sampled>>, StepError> {
        Ok(vec![None; rows.len()])
    }
}

/// Where the engine's own drafts may come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drafting {
    Off,
    /// The prompt, the reply, the prediction and the grammar.
    Lookup,
    /// Those, and [`Runner::draft`].
    Model,
}

#[derive(Debug, Clone, Copy)]
pub struct DraftRow<'a> {
    /// A decoding chunk of the next plan. Its drafts are the guesses so far, for which its tables have room.
    pub chunk: &'a Chunk,
    /// How the model will sample the token after them. A guess made with the same noise is likelier to be that token.
    pub next: SampleRow<'a>,
}

/// Everything that decides one token, besides the logits.
///
/// A sequence that ended after its step was planned gets a greedy row with an empty prompt, whose token is ignored.
#[derive(Debug, Clone, Copy)]
pub struct SampleRow<'a> {
    pub sampling: &'a Sampling,
    pub prompt: &'a [TokenId],
    pub generated: &'a [TokenId],
    /// See `Constraint::allowed`.
    pub allowed: Option<&'a [u32]>,
    pub logprobs: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StepError {
    /// This step failed, but later ones may not.
    #[error("{0}")]
    Failed(String),
    /// The same, and all that the pool held is lost too.
    #[error("{0}")]
    CacheLost(String),
    /// Nothing will run on this device again.
    #[error("the device was lost: {0}")]
    DeviceLost(String),
    /// The model can no longer give right answers, though the device works.
    #[error("{0}")]
    Fatal(String),
}
