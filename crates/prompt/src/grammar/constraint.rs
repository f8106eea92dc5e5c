//! Follows a reply through its reasoning and into its answer, and gives the mask for each token.

use std::sync::Arc;

use tailrace_types::{Constraint, TokenId};

use super::{matcher::BoundedMatcher, unenforced::Unenforced};
use crate::{
    Limit, PromptError,
    reply::Thinking,
    text::{Tokenizer, Vocabulary},
};

/// A request's [`Constraint`]. Clone it for each of `n` choices: the clones share the compiled grammar.
#[derive(Clone)]
pub struct GrammarConstraint {
    phase: Phase,
    /// `None` leaves the answer free.
    answer: Option<BoundedMatcher>,
    /// The answer as it was, while it takes tokens that may turn out to open reasoning.
    unbegun: Option<BoundedMatcher>,
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Arc<[TokenId]>,
    thought: Option<Thought>,
    unenforced: Arc<Unenforced>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The model may still choose to reason. This counts the tokens of the opening marker that it has written.
    Start(usize),
    Reasoning,
    /// The rest of a marker is forced. This counts the tokens of it that have been written.
    Forced(Marker, usize),
    /// A blank line may follow the reasoning. This counts the line breaks still allowed.
    Gap(usize),
    Answer,
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Marker {
    Open,
    Close,
    After,
}

#[derive(Clone)]
struct Thought {
    markers: Thinking,
    /// Empty if the opening marker is plain text, which a grammar does not offer.
    open: Vec<TokenId>,
    close: Vec<TokenId>,
    after: Vec<TokenId>,
    /// The closing marker's last character.
    close_end: Vec<TokenId>,
    /// The tokens for one line break and for two, as far as the vocabulary has them.
    gap: Vec<TokenId>,
    budget: usize,
    /// The latest text, as far as a marker could reach.
    recent: Vec<u8>,
}

impl Constraint for GrammarConstraint {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.enforce_budget();
        let words = self.vocabulary.len().div_ceil(32);
        let also: &[TokenId] = match (self.phase, &self.thought) {
            (Phase::Forced(marker, done), Some(thought)) => {
                return Ok(Some(toggled(vec![0; words], &thought.tokens(marker)[done..=done])));
            }
            _ if self.answer.is_none() => return Ok(None),
            (Phase::Ended, _) => return Ok(Some(toggled(vec![0; words], &self.stop_tokens))),
            // A reply that ended here would have no answer.
            (Phase::Reasoning, _) => {
                let mut all = vec![u32::MAX; words];
                all[words - 1] >>= words * 32 - self.vocabulary.len();
                return Ok(Some(toggled(all, &self.stop_tokens)));
            }
            (Phase::Start(done), Some(thought)) => thought.open.get(done..=done).unwrap_or_default(),
            (Phase::Gap(left), Some(thought)) => &thought.gap[..left.min(thought.gap.len())],
            _ => &[],
        };
        let Some(answer) = &mut self.answer else { return Ok(None) };
        let mut mask = answer.mask().map_err(gave_up)?;
        also.iter().for_each(|&token| mask.allow_token(token));
        Ok(Some(mask.as_slice()[..words].to_vec()))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.enforce_budget();
        if self.stop_tokens.contains(&token) {
            self.phase = Phase::Ended;
            return Ok(());
        }
        let bytes = self.vocabulary.bytes(token);
        self.phase = match (self.phase, &mut self.thought) {
            (Phase::Start(_), Some(thought)) if self.answer.is_none() => thought.before_reasoning(bytes),
            (Phase::Start(done), Some(thought)) if thought.open.get(done) == Some(&token) => {
                let opening = thought.continuing(Marker::Open, done + 1);
                if opening != Phase::Reasoning && self.answer_takes(token)? {
                    Phase::Start(done + 1)
                } else {
                    self.answer = self.unbegun.take().or(self.answer.take());
                    opening
                }
            }
            (Phase::Reasoning, Some(thought)) => thought.in_reasoning(bytes),
            (Phase::Forced(marker, done), Some(thought)) => thought.continuing(marker, done + 1),
            (Phase::Gap(left), Some(thought)) if thought.gap.contains(&token) && bytes.len() <= left => {
                Phase::Gap(left - bytes.len())
            }
            _ => {
                if let Some(answer) = &mut self.answer {
                    answer.accept(token).map_err(gave_up)?;
                }
                Phase::Answer
            }
        };
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        self.answer.as_ref().is_none_or(BoundedMatcher::has_time_to_spare).then(|| Box::new(self.clone()) as _)
    }

    fn forced(&self) -> Vec<TokenId> {
        match (self.phase, &self.thought, &self.answer) {
            (Phase::Forced(marker, done), Some(thought), _) => thought.tokens(marker)[done..].to_vec(),
            (Phase::Answer, _, Some(answer)) if answer.has_time_to_spare() => answer.forced(),
            _ => Vec::new(),
        }
    }
}

impl GrammarConstraint {
    /// `answer` is what [`Compiler::compile`](super::Compiler::compile) gave, if the answer has a grammar.
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        stop_tokens: Arc<[TokenId]>,
        thinking: Option<Thinking>,
        answer: Option<(BoundedMatcher, Unenforced)>,
    ) -> Result<Self, PromptError> {
        let phase = match thinking {
            Some(thinking) if thinking.begun => Phase::Reasoning,
            Some(_) => Phase::Start(0),
            None => Phase::Answer,
        };
        let (answer, unenforced) = answer.unzip();
        Ok(Self {
            phase,
            answer,
            unbegun: None,
            vocabulary: tokenizer.vocabulary.clone(),
            stop_tokens,
            thought: thinking.map(|markers| Thought::new(tokenizer, markers)).transpose()?,
            unenforced: unenforced.unwrap_or_default().into(),
        })
    }

    pub fn unenforced(&self) -> &Unenforced {
        &self.unenforced
    }

    /// The headers of reasoning and of an answer may begin alike, so the answer follows as far as it can.
    fn answer_takes(&mut self, token: TokenId) -> Result<bool, String> {
        let Some(answer) = &mut self.answer else { return Ok(false) };
        let is_allowed = answer.mask().map_err(gave_up)?.is_allowed(token);
        if is_allowed {
            self.unbegun.get_or_insert_with(|| answer.clone());
            answer.accept(token).map_err(gave_up)?;
        }
        Ok(is_allowed)
    }

    fn enforce_budget(&mut self) {
        if self.phase == Phase::Reasoning && self.thought.as_ref().is_some_and(|thought| thought.budget == 0) {
            self.phase = Phase::Forced(Marker::Close, 0);
        }
    }
}

impl Thought {
    fn new(tokenizer: &Tokenizer, markers: Thinking) -> Result<Self, PromptError> {
        let spell = |text: &str| match tokenizer.id(text) {
            Some(token) => Ok(vec![token]),
            None => tokenizer.encode(text, Limit::default()).map(|encoded| encoded.tokens),
        };
        let spells = |token: TokenId, text: &str| tokenizer.vocabulary.bytes(token) == text.as_bytes();
        let whole = |text: &str| spell(text).ok()?.pop().filter(|&token| spells(token, text));
        let open = spell(markers.open)?;
        let is_marked = open.len() == 1 || open.iter().any(|&token| tokenizer.vocabulary.is_added(token));
        Ok(Self {
            markers,
            open: if is_marked { open } else { Vec::new() },
            close: spell(markers.close)?,
            after: if markers.after.is_empty() { Vec::new() } else { spell(markers.after)? },
            close_end: spell(&markers.close[markers.close.len() - 1..])?,
            gap: ["\n", "\n\n"].into_iter().map_while(whole).collect(),
            budget: markers.budget.unwrap_or(usize::MAX),
            recent: Vec::new(),
        })
    }

    fn tokens(&self, marker: Marker) -> &[TokenId] {
        match marker {
            Marker::Open => &self.open,
            Marker::Close => &self.close,
            Marker::After => &self.after,
        }
    }

    /// The phase once `done` tokens of a marker have been written.
    fn continuing(&self, marker: Marker, done: usize) -> Phase {
        match marker {
            _ if done < self.tokens(marker).len() => Phase::Forced(marker, done),
            Marker::Open => Phase::Reasoning,
            Marker::Close => self.closed(),
            Marker::After => Phase::Answer,
        }
    }

    fn closed(&self) -> Phase {
        if self.after.is_empty() { Phase::Gap(2) } else { Phase::Forced(Marker::After, 0) }
    }

    fn before_reasoning(&mut self, bytes: &[u8]) -> Phase {
        self.recent.extend(bytes);
        let text = self.recent.trim_ascii_start();
        let open = self.markers.open.as_bytes();
        if text.starts_with(open) {
            Phase::Reasoning
        } else if open.starts_with(text) {
            Phase::Start(0)
        } else {
            Phase::Answer
        }
    }

    fn in_reasoning(&mut self, bytes: &[u8]) -> Phase {
        let close = self.markers.close.as_bytes();
        self.budget -= 1;
        self.recent.drain(..self.recent.len().saturating_sub(close.len()));
        self.recent.extend(bytes);
        if self.recent.windows(close.len()).any(|window| window == close) {
            self.closed()
        } else if self.recent.ends_with(&close[..close.len() - 1]) {
            // A token that finished the marker could run on into the answer, unchecked.
            self.close = self.close_end.clone();
            Phase::Forced(Marker::Close, 0)
        } else {
            Phase::Reasoning
        }
    }
}

fn gave_up(reason: String) -> String {
    format!("the requested format could not be enforced to the end of the reply: {reason}")
}

fn toggled(mut mask: Vec<u32>, tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().for_each(|&token| mask[token as usize / 32] ^= 1 << (token % 32));
    mask
}

impl std::fmt::Debug for GrammarConstraint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GrammarConstraint({:?})", self.phase)
    }
}
