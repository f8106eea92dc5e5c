//! Finds which message each token of a prompt came from.
//!
//! Rendering every prefix of the chat would be exact, but quadratic. Each message's opening words are searched for
//! instead, and one that the template does not show counts as part of the one before.

use crate::job::{Job, RenderedPrompt};

const OPENING_BYTES: usize = 24;
/// A search that fails reads the rest of the prompt, so only this many may.
const MAX_FAILED_SEARCHES: usize = 64;

/// The first token of each message, ascending, with its `source_index`.
#[derive(Debug, Clone, Default)]
pub struct MessageStarts(Vec<(usize, Option<usize>)>);

impl MessageStarts {
    /// `expanded` turns a count of the rendering's tokens into one of the prompt's.
    pub(crate) fn find(job: &Job, prompt: &RenderedPrompt, expanded: impl Fn(usize) -> usize) -> Self {
        let mut starts = Vec::new();
        let mut cursor = 0;
        let mut failed = 0;
        for message in &prompt.messages {
            let texts = message.content.iter().filter_map(|part| part.text()).map(str::trim);
            let mut texts = texts.chain(message.tool_calls.iter().map(|call| call.name.as_str()));
            let Some(text) = texts.find(|text| !text.is_empty()).filter(|_| failed < MAX_FAILED_SEARCHES) else {
                continue;
            };
            let Some(offset) = prompt.text[cursor..].find(&text[..text.floor_char_boundary(OPENING_BYTES)]) else {
                failed += 1;
                continue;
            };
            // Its header begins after the last end of a turn.
            let gap = prompt.encoded.count_until(cursor)..prompt.encoded.count_until(cursor + offset);
            let turn_end =
                gap.clone().rfind(|&index| job.processor.stop_tokens.contains(&prompt.encoded.tokens[index]));
            starts.push((expanded(turn_end.map_or(gap.end, |index| index + 1)), message.source_index));
            let shown = prompt.text[cursor + offset..].bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
            cursor = prompt.text.floor_char_boundary(cursor + offset + shown);
        }
        Self(starts)
    }

    /// What comes before the first message, such as the tools, counts as part of it.
    pub fn source_index(&self, token: usize) -> Option<usize> {
        self.0.get(self.0.partition_point(|(start, _)| *start <= token).saturating_sub(1))?.1
    }
}
