//! From `--speculate` and `--draft-model` to a runner's drafter.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use tailrace_prompt::Processor;
use tailrace_runner::Speculation;

use crate::{
    hub,
    settings::{ModelArgs, SpeculateChoice},
};

impl ModelArgs {
    /// A draft model can be planned for at once, but loaded only after [`Self::fetch_draft_model`].
    pub fn speculation(&self) -> Result<Speculation> {
        Ok(match (self.speculate, &self.draft_model) {
            (SpeculateChoice::Off, _) => Speculation::Off,
            (SpeculateChoice::Auto, None) => Speculation::Auto,
            (SpeculateChoice::Auto, Some(draft)) => {
                Speculation::DraftModel(Arc::new(hub::describe(draft).context("cannot open --draft-model")?))
            }
        })
    }

    /// Downloads the draft model if need be, and refuses it unless its tokens mean what those of `target` do.
    pub fn fetch_draft_model(&self, target: &Path) -> Result<()> {
        let (SpeculateChoice::Auto, Some(draft)) = (self.speculate, &self.draft_model) else { return Ok(()) };
        let options = tailrace_prompt::Options::default();
        let open_draft = || anyhow::Ok(Processor::load(&hub::resolve(draft)?, &options)?);
        let ours = open_draft().context("cannot open --draft-model")?;
        let theirs = Processor::load(target, &options)?;
        if let Some(token) = ours.first_unlike_token(&theirs) {
            bail!(
                "--draft-model {draft} has another vocabulary than {}: token {token} is {:?} in it, not {:?}; \
                 choose a smaller model of the same family",
                self.model,
                ours.token_text(token),
                theirs.token_text(token)
            );
        }
        Ok(())
    }
}
