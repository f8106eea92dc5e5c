//! Limits what the model may write: a grammar for the answer, which starts once the reasoning has ended.

mod budget;
mod compiler;
mod constraint;
mod gbnf;
mod lark;
mod literal;
mod matcher;
mod parameters;
mod refusal;
mod regex_cost;
mod rules;
mod schema;
mod unenforced;
mod writer;
mod xml;

pub(crate) use compiler::Compiler;
pub use constraint::GrammarConstraint;
pub(crate) use refusal::invalid;
pub use unenforced::Unenforced;
pub(crate) use writer::GrammarWriter;
