//! Fill-in-the-middle prompts.

use tailrace_types::TokenId;

use crate::{Limit, Processor, PromptError};

/// Each family's prompt, word by word. A checkpoint uses the first whose markers are all tokens of its own.
const LAYOUTS: [&str; 7] = [
    "<fim_prefix> PREFIX <fim_suffix> SUFFIX <fim_middle>",
    "<|fim_prefix|> PREFIX <|fim_suffix|> SUFFIX <|fim_middle|>",
    "<fim-prefix> PREFIX <fim-suffix> SUFFIX <fim-middle>",
    "<｜fim▁begin｜> PREFIX <｜fim▁hole｜> SUFFIX <｜fim▁end｜>",
    "<|code_prefix|> PREFIX <|code_suffix|> SUFFIX <|code_middle|>",
    "▁<PRE> PREFIX ▁<SUF> SUFFIX ▁<MID>",
    "[SUFFIX] SUFFIX [PREFIX] PREFIX",
];
/// A middle ends as a file does, which for a chat model is not how a turn ends.
const ENDS: [&str; 8] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|repo_name|>",
    "▁<EOT>",
];

impl Processor {
    /// A prompt for the text between `prefix` and `suffix`. `None` if the model was not trained to write it.
    pub fn encode_infill(
        &self,
        prefix: &str,
        suffix: &str,
        limit: Limit<'_>,
    ) -> Result<Option<Vec<TokenId>>, PromptError> {
        let Some(layout) = self.infill_layout() else { return Ok(None) };
        let mut tokens = Vec::new();
        for word in layout.split(' ') {
            match self.tokenizer.id(word) {
                Some(marker) if !matches!(word, "PREFIX" | "SUFFIX") => tokens.push(marker),
                _ => {
                    let text = self.literals.escape(if word == "PREFIX" { prefix } else { suffix });
                    tokens.extend(self.tokenizer.encode(&text, limit)?.tokens);
                }
            }
        }
        self.tokenizer.frame(&mut tokens);
        limit.check_length(tokens.len())?;
        Ok(Some(tokens))
    }

    /// Whether the model was trained to fill in the middle.
    pub fn fills_in(&self) -> bool {
        self.infill_layout().is_some()
    }

    fn infill_layout(&self) -> Option<&'static str> {
        let is_known = |word: &str| matches!(word, "PREFIX" | "SUFFIX") || self.tokenizer.id(word).is_some();
        LAYOUTS.into_iter().find(|layout| layout.split(' ').all(is_known))
    }

    /// The tokens that end a middle, besides [`Self::stop_tokens`].
    pub fn infill_stop_tokens(&self) -> impl Iterator<Item = TokenId> {
        ENDS.iter().filter_map(|marker| self.tokenizer.id(marker))
    }
}
