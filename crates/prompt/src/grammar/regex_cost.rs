//! Estimates the work on regular expressions that llguidance does before it looks at its limits.

use std::convert::Infallible;

use llguidance::derivre::{ExprRef, RegexBuilder, raw::ExprSet};
use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, Visitor};

/// `\pL` and `\w` each become hundreds of ranges.
const UNICODE_CLASS_STEPS: usize = 200;
/// Case folding visits every character of a class.
const FOLDED_PER_STEP: usize = 16;
const MAX_DERIVATIVE_TERMS: usize = 4_000_000;

/// The steps that parsing `regex` will take, or what is wrong with it.
pub(super) fn parsing_steps(regex: &str) -> Result<usize, String> {
    let ast = ast::parse::Parser::new().parse(regex).map_err(|error| error.kind().to_string())?;
    let Ok(steps) = ast::visit(&ast, Parsing::default());
    Ok(steps)
}

#[derive(Default)]
struct Parsing {
    steps: usize,
    depth: usize,
    ignores_case: bool,
    /// The items so far of the class being read, and the characters of all classes.
    class_items: usize,
    class_characters: usize,
}

impl Parsing {
    fn unicode_class(&mut self) {
        self.steps += UNICODE_CLASS_STEPS;
        self.class_characters += char::MAX as usize;
    }
}

impl Visitor for Parsing {
    type Output = usize;
    type Err = Infallible;

    fn finish(self) -> Result<usize, Infallible> {
        Ok(self.steps + if self.ignores_case { self.class_characters / FOLDED_PER_STEP } else { 0 })
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Infallible> {
        // Each enclosing group copies what it holds.
        self.steps += 1 + self.depth / 4;
        self.depth += 1;
        self.class_items = 0;
        let flags = match ast {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        self.ignores_case |= flags.is_some_and(|flags| flags.flag_state(Flag::CaseInsensitive) == Some(true));
        match ast {
            Ast::ClassUnicode(_) => self.unicode_class(),
            Ast::ClassPerl(_) => self.steps += UNICODE_CLASS_STEPS,
            _ => {}
        }
        Ok(())
    }

    fn visit_post(&mut self, _: &Ast) -> Result<(), Infallible> {
        self.depth -= 1;
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        // A class is sorted again for each item that joins it.
        self.class_items += 1;
        self.steps += 1 + self.class_items / 8;
        match item {
            ClassSetItem::Range(range) => self.class_characters += range.end.c as usize - range.start.c as usize,
            ClassSetItem::Unicode(_) | ClassSetItem::Perl(_) => self.unicode_class(),
            ClassSetItem::Bracketed(class) if class.negated => self.class_characters += char::MAX as usize,
            _ => {}
        }
        Ok(())
    }
}

/// Whether one derivative of every expression stays small. It is quadratic in `a?a?a?…` and in nested repeats.
pub(super) fn is_tractable(regexes: &RegexBuilder) -> bool {
    derivative_terms(regexes.exprset()) <= MAX_DERIVATIVE_TERMS
}

fn derivative_terms(expressions: &ExprSet) -> usize {
    // The library does not export the type of its tags.
    let mut samples = RegexBuilder::new();
    let [concat, or, repeat] = ["a?b", "ab|cd", "a*"].map(|regex| {
        let sample = samples.mk_regex(regex).expect("a valid regex");
        samples.exprset().get_tag(sample)
    });
    // Of each expression's derivative: how many alternatives it has, and how long the longest is.
    let mut widths = vec![1; expressions.len() + 1];
    let mut lengths = widths.clone();
    let mut terms = 0;
    // An expression comes after its arguments.
    for id in (1..=expressions.len() as u32).map(ExprRef::new).filter(|&id| expressions.is_valid(id)) {
        let tag = expressions.get_tag(id);
        let arguments = expressions.get_args(id);
        let longest = arguments.iter().map(|argument| lengths[argument.as_usize()]).max().unwrap_or(0);
        let mut width = 1;
        let mut length = 1 + longest;
        if let [head, tail] = *arguments
            && tag == concat
        {
            width += if expressions.is_nullable(head) { widths[tail.as_usize()] } else { 0 };
            length = lengths[head.as_usize()] + lengths[tail.as_usize()];
            terms += lengths[head.as_usize()];
        } else if tag == or {
            width = arguments.iter().map(|argument| widths[argument.as_usize()]).sum();
        } else if tag == repeat {
            terms += length;
        }
        // Shared expressions are built once.
        widths[id.as_usize()] = width.min(expressions.len());
        lengths[id.as_usize()] = length.min(expressions.len());
        terms += widths[id.as_usize()];
    }
    terms
}
