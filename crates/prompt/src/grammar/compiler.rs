//! Compiles grammars against one vocabulary.

use std::{panic::AssertUnwindSafe, sync::Arc, thread};

use llguidance::{
    Logger, Matcher, ParserFactory,
    api::{GrammarInit, ParserLimits, TopLevelGrammar},
    panic_utils::catch_unwind,
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value;
use tailrace_types::TokenId;

use super::{
    matcher::{BoundedMatcher, Timer},
    refusal::{TOO_AMBIGUOUS, cannot_enforce, invalid, reason, too_complex},
    regex_cost::is_tractable,
};
use crate::{PromptError, text::Vocabulary};

/// llguidance recurses along every chain of references. Only the pages that it touches take memory.
const STACK_BYTES: usize = 256 << 20;
/// The parser's items at one position. An optional property takes four, and the library's own limit is 2,000.
const MAX_ROW_ITEMS: usize = 10_000;
const MAX_OPEN: usize = MAX_ROW_ITEMS / 5;
/// The items that one mask may make. Recursive GBNF passes the library's 50,000, and masks are bounded by time too.
const MAX_MASK_ITEMS: usize = 2_000_000;

pub(crate) struct Compiler {
    factory: ParserFactory,
    timer: Timer,
    /// Tokens that a grammar names by id, and that never count as text.
    pub(super) markers: Vec<(String, TokenId)>,
}

/// What llguidance makes of a schema.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Enforced,
    Unsatisfiable,
    Unsupported,
}

impl Compiler {
    pub fn new(vocabulary: &Vocabulary, stop_tokens: &[TokenId]) -> Result<Self, PromptError> {
        let &eos = stop_tokens
            .first()
            .ok_or_else(|| invalid("the checkpoint names no end-of-turn token, so a constrained reply cannot end"))?;
        let markers: Vec<_> = vocabulary
            .added()
            .filter(|&(id, text)| vocabulary.is_special(id) || text.len() > 2 && text.starts_with(['<', '[']))
            .map(|(id, text)| (text.to_owned(), id))
            .collect();
        let mut words: Vec<_> = (0..vocabulary.len() as TokenId).map(|id| vocabulary.bytes(id).to_vec()).collect();
        for &id in markers.iter().map(|(_, id)| id).chain(stop_tokens) {
            words[id as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.bytes(id)].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, eos), &words).with_eos_tokens(stop_tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new_simple(&tokens).map_err(cannot_enforce)?;
        Ok(Self { factory, timer: Timer::start().map_err(cannot_enforce)?, markers })
    }

    /// Runs `write` and compiles its grammar, on a thread whose stack holds the longest chain of references.
    /// The first mask is computed here, as it is often the slowest and shows a grammar that nothing can satisfy.
    pub fn compile<T: Send>(
        &self,
        write: impl FnOnce() -> Result<(TopLevelGrammar, T), PromptError> + Send,
    ) -> Result<(BoundedMatcher, T), PromptError> {
        let work = || {
            let (grammar, written) = write()?;
            let matcher = self.matcher(grammar, limits()).map_err(|error| cannot_enforce(reason(error)))?;
            let mut matcher = BoundedMatcher::new(matcher, self.timer.clone());
            matcher.mask().map_err(cannot_enforce)?;
            Ok((matcher, written))
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let outcome = thread.spawn_scoped(scope, work).map_err(cannot_enforce)?.join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Tries out the schema of one string or number. Only compiling tells which patterns and ranges will work.
    pub(super) fn probe(&self, schema: Value) -> Verdict {
        let limits = ParserLimits { precompute_large_lexemes: false, ..limits() };
        match self.matcher(TopLevelGrammar::from_json_schema(schema), limits) {
            Ok(_) => Verdict::Enforced,
            Err(error) if error.starts_with("Unsatisfiable") => Verdict::Unsatisfiable,
            Err(_) => Verdict::Unsupported,
        }
    }

    fn matcher(&self, grammar: TopLevelGrammar, limits: ParserLimits) -> Result<Matcher, String> {
        let parser = catch_unwind(AssertUnwindSafe(|| {
            let tokens = Some(self.factory.tok_env().clone());
            let (rules, lexer) = GrammarInit::Serialized(grammar).to_internal(tokens, limits.clone())?;
            if !is_tractable(&lexer.regex_builder) {
                return Ok(None);
            }
            let grammar = GrammarInit::Internal(rules, lexer);
            let silent = Logger::new(0, 0);
            self.factory
                .create_parser_from_init_ext(grammar, silent, InferenceCapabilities::default(), limits)
                .map(Some)
        }));
        let parser = parser.map_err(|error| error.to_string())?.ok_or_else(too_complex)?;
        // The library checks the first row only once a token has been accepted.
        if parser.parser.stats().all_items > MAX_ROW_ITEMS {
            return Err(TOO_AMBIGUOUS.into());
        }
        Ok(Matcher::new(Ok(parser)))
    }
}

/// Refuses before the queue what would pass `MAX_ROW_ITEMS` in the middle of a reply.
pub(super) fn check_open(count: usize) -> Result<(), PromptError> {
    if count > MAX_OPEN {
        return Err(invalid(format!(
            "{count} optional properties, alternatives or tools are open at one point, but the limit is {MAX_OPEN}; \
             remove some, require some, or group them in nested objects"
        )));
    }
    Ok(())
}

fn limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: MAX_ROW_ITEMS,
        step_max_items: MAX_MASK_ITEMS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}
