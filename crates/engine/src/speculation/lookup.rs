//! Prompt lookup: finds where the reply's last tokens occurred before, and guesses that the same will follow.
//!
//! Each text has an index, and a guess weighs only so many places, so its cost does not grow with the prompt.

use std::{cmp::Reverse, sync::Arc};

use tailrace_types::TokenId;

use super::{
    acceptance::{Evidence, Guess},
    ngrams::Ngrams,
};

/// Longer matches are no better evidence.
const LONGEST_MATCH: usize = 32;
/// After a match this long, the reply is taken to be copying, and to take up the same place again after an edit.
const COPYING: usize = 8;
/// The places weighed for each n-gram. An older match is found once the reply reaches a rarer n-gram of it.
const LATEST_PLACES: usize = 64;
/// These are weighed too, so that a copy resumes after an edit even at a common n-gram.
const PLACES_PAST_CURSOR: usize = 512;

#[derive(Default)]
pub(super) struct Lookup {
    prediction: Arc<[TokenId]>,
    /// Where it was last copying: a text, and the index of the next token.
    cursor: (Text, usize),
    /// The last match of any length: its text, and how far its next token's index is ahead of the reply's length.
    followed: Option<(Text, isize)>,
    /// By text.
    indices: [Index; 3],
}

#[derive(Default)]
struct Index {
    unigrams: Ngrams<1>,
    trigrams: Ngrams<3>,
}

/// In order of preference, last first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Text {
    Prompt,
    Reply,
    #[default]
    Prediction,
}

impl Lookup {
    pub fn new(prediction: Arc<[TokenId]>) -> Self {
        Self { prediction, ..Self::default() }
    }

    /// Brings the indices up to date. Only the first call takes long, about as long as a dozen scans of the prompt.
    pub fn index(&mut self, prompt: &[TokenId], generated: &[TokenId]) {
        for (index, tokens) in self.indices.iter_mut().zip([prompt, generated, &self.prediction]) {
            index.unigrams.extend(tokens);
            index.trigrams.extend(tokens);
        }
    }

    /// The prompt must stay the same, and the reply may only grow.
    pub fn propose(&mut self, prompt: &[TokenId], generated: &[TokenId], most: usize) -> Vec<Guess> {
        self.index(prompt, generated);
        let mut ending: Vec<_> = prompt.iter().chain(generated).rev().take(LONGEST_MATCH).copied().collect();
        ending.reverse();
        let texts = [prompt, generated, &self.prediction];
        let mut best = None;
        for (text, tokens) in [Text::Prompt, Text::Reply, Text::Prediction].into_iter().zip(texts) {
            let matches = |&next: &usize| (1..tokens.len()).contains(&next) && ending.last() == Some(&tokens[next - 1]);
            for next in self.places(text, &ending, generated.len()).filter(matches) {
                let length = tokens[..next].iter().rev().zip(ending.iter().rev()).take_while(|(a, b)| a == b).count();
                // A reply that has kept to the prediction from its start has matched all that there is.
                let is_whole = text == Text::Prediction && next == generated.len() && length >= next;
                let length = if is_whole { length.max(COPYING) } else { length };
                // Of equal matches, the first past the cursor; failing that, the latest.
                let nearness = next.checked_sub(self.cursor.1).filter(|_| text == self.cursor.0).map(Reverse);
                best = best.max(Some((length, nearness, text, next)));
            }
        }
        let Some((length, _, text, next)) = best else { return Vec::new() };
        let tokens = texts[text as usize];
        self.followed = Some((text, next as isize - generated.len() as isize));
        if length >= COPYING {
            self.cursor = (text, next);
        }
        // A reply that repeats its own ending goes round again.
        let count = if text == Text::Reply { most } else { most.min(tokens.len() - next) };
        let evidence = if text == Text::Prediction { Evidence::Predicted } else { Evidence::Matched };
        let following = tokens[next..].iter().cycle().take(count);
        following.zip(length..).map(|(&token, length)| Guess { token, evidence: evidence(length) }).collect()
    }

    /// The indices in a text at which the reply's next token may be. Some repeat, and some lie outside it.
    fn places(&self, text: Text, ending: &[TokenId], reply_length: usize) -> impl Iterator<Item = usize> {
        let Index { unigrams, trigrams } = &self.indices[text as usize];
        let latest = trigrams.places(ending).take(LATEST_PLACES).chain(unigrams.places(ending).take(LATEST_PLACES));
        let past_cursor = (self.cursor.1..).take(if text == self.cursor.0 { PLACES_PAST_CURSOR } else { 0 });
        let followed = self.followed.filter(|it| it.0 == text).map(|it| reply_length.wrapping_add_signed(it.1));
        latest.chain(past_cursor).chain(followed).chain((text == Text::Prediction).then_some(reply_length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(guesses: Vec<Guess>) -> Vec<TokenId> {
        guesses.into_iter().map(|guess| guess.token).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let propose = |prompt: &[_], generated: &[_], most| tokens(Lookup::default().propose(prompt, generated, most));
        assert_eq!(propose(&[1, 2, 3, 4, 9, 2, 5, 6], &[1, 2], 2), [3, 4]);
        assert_eq!(propose(&[1, 2, 3, 4, 9, 2, 5, 6], &[7, 2], 4), [5, 6]);
        assert_eq!(propose(&[1, 2, 3], &[7, 8], 4), []);
        assert_eq!(propose(&[1], &[7, 8, 7], 5), [8, 7, 8, 7, 8]);
    }

    /// Each line is its number, then an indent that all have.
    #[test]
    fn a_copy_from_early_in_a_long_prompt_is_found_and_followed_through_common_ngrams() {
        let file: Vec<TokenId> = (100..10_100).flat_map(|line| [line, 1, 2, 3, 4, 5, 6, 7, 8, 9]).collect();
        let mut lookup = Lookup::default();
        let start = 57;
        for end in start + 4..start + 200 {
            assert_eq!(tokens(lookup.propose(&file, &file[start..end], 12)), file[end..][..12], "at token {end}");
        }
        // A line is inserted, and only the cursor tells which of 10,000 indents comes next.
        let edited = [&file[start..260], &[50, 51, 1]].concat();
        assert_eq!(tokens(lookup.propose(&file, &edited, 12)), file[262..][..12]);
    }

    #[test]
    fn copying_resumes_after_an_edit_where_it_left_off() {
        let file: Vec<TokenId> = [0, 50].into_iter().chain(1..10).chain([20, 0, 60, 0, 70]).collect();
        let mut lookup = Lookup::default();
        let mut reply: Vec<TokenId> = (1..10).collect();
        assert_eq!(tokens(lookup.propose(&file, &reply, 1)), [20]);
        reply.extend([21, 0]);
        assert_eq!(tokens(lookup.propose(&file, &reply, 1)), [60]);
    }

    #[test]
    fn a_prediction_is_trusted_from_the_first_token() {
        let guesses = Lookup::new([5, 6, 7].into()).propose(&[4, 5, 9, 4], &[5], 8);
        assert_eq!(guesses[0].evidence, Evidence::Predicted(COPYING));
        assert_eq!(tokens(guesses), [6, 7]);
    }
}
