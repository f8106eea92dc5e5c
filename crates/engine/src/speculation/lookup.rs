//! Prompt lookup: finds where the reply's last tokens occurred before, and guesses that the same will follow.
//!
//! It scans, and keeps no index, so a request costs no memory and a long prompt holds no step up while it is indexed.

use std::sync::Arc;

use tailrace_types::TokenId;

use super::acceptance::{Evidence, Guess};

/// Longer matches are no better evidence.
const LONGEST_MATCH: usize = 32;
/// After a match this long, the reply is taken to be copying, and to take up the same place again after an edit.
const COPYING: usize = 8;

#[derive(Default)]
pub(super) struct Lookup {
    prediction: Arc<[TokenId]>,
    /// Where it was last copying: a text, and the index of the next token.
    cursor: (Text, usize),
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

    pub fn propose(&mut self, prompt: &[TokenId], generated: &[TokenId], most: usize) -> Vec<Guess> {
        let ending: Vec<_> = prompt.iter().chain(generated).rev().take(LONGEST_MATCH).copied().collect();
        let mut best = None;
        for (text, tokens) in [(Text::Prediction, &*self.prediction), (Text::Reply, generated), (Text::Prompt, prompt)]
        {
            let is_cursor_text = text == self.cursor.0;
            for next in (1..tokens.len()).filter(|next| tokens[next - 1] == ending[0]) {
                let length = tokens[..next].iter().rev().zip(&ending).take_while(|(a, b)| a == b).count();
                // A reply that has kept to the prediction from its start has matched all that there is.
                let is_whole = text == Text::Prediction && next == generated.len() && length >= next;
                let length = if is_whole { length.max(COPYING) } else { length };
                // Of equal matches, the first past the cursor; failing that, the latest.
                let nearness = next.checked_sub(self.cursor.1).filter(|_| is_cursor_text).map(std::cmp::Reverse);
                best = best.max(Some((length, nearness, text, next, tokens)));
            }
        }
        let Some((length, _, text, next, tokens)) = best else { return Vec::new() };
        if length >= COPYING {
            self.cursor = (text, next);
        }
        // A reply that repeats its own ending goes round again.
        let count = if text == Text::Reply { most } else { most.min(tokens.len() - next) };
        let evidence = if text == Text::Prediction { Evidence::Predicted } else { Evidence::Matched };
        let following = tokens[next..].iter().cycle().take(count);
        following.zip(length..).map(|(&token, length)| Guess { token, evidence: evidence(length) }).collect()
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
        let mut lookup = Lookup::default();
        assert_eq!(tokens(lookup.propose(&[1, 2, 3, 4, 9, 2, 5, 6], &[1, 2], 2)), [3, 4]);
        assert_eq!(tokens(lookup.propose(&[1, 2, 3, 4, 9, 2, 5, 6], &[7, 2], 4)), [5, 6]);
        assert_eq!(tokens(lookup.propose(&[1, 2, 3], &[7, 8], 4)), []);
        assert_eq!(tokens(lookup.propose(&[1], &[7, 8, 7], 5)), [8, 7, 8, 7, 8]);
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
