//! Describes a way of writing tool calls. The parser, the grammars and the prompt all read it.

/// Stands for the name of a function or a parameter.
pub(crate) const NAME: &str = "NAME";
/// Stands for a call's number in a spelling.
pub(crate) const INDEX: &str = "INDEX";
/// On each side of a string in Gemma 4's arguments. Nothing is escaped between them.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

pub(crate) fn ends_name(c: char) -> bool {
    c.is_whitespace() || c.is_control() || "\"\\`<>[]{}".contains(c)
}

#[derive(Debug)]
pub(crate) struct Syntax {
    /// Any of these turns from content to calls.
    pub openers: &'static [&'static str],
    /// The characters with which a reply can begin a call that has no opener.
    pub bare: &'static str,
    /// Skipped before a call.
    pub leads: &'static [&'static str],
    /// What comes before the arguments, besides a JSON object's head. A space stands for any whitespace, or none.
    pub heads: &'static [&'static str],
    /// Skipped after a call.
    pub closers: &'static [&'static str],
    /// Turns from calls back to content, where prose could pass for another call.
    pub end: Option<&'static str>,
    /// Tokens that end the turn, which a checkpoint's config may leave out.
    pub stops: &'static [&'static str],
    pub arguments: Arguments,
    pub channels: Option<&'static Channels>,
    pub spelling: Spelling,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Arguments {
    Json,
    Xml(&'static Elements),
    /// `a='x', n=2`
    Python,
    /// `{a:<|"|>x<|"|>,n:2}`
    Gemma,
}

/// The exact text that the model was trained on: opener, `first`, the calls with `between`, then `last`.
#[derive(Debug)]
pub(crate) struct Spelling {
    pub first: &'static str,
    /// Before a call's arguments.
    pub head: &'static str,
    /// After them.
    pub tail: &'static str,
    /// `None` if a reply holds one call at most.
    pub between: Option<&'static str>,
    pub last: &'static str,
}

/// Arguments as an element for each parameter. A string is written as it is, and any other value as JSON.
#[derive(Debug)]
pub(crate) struct Elements {
    /// What comes before a value, as a pattern like a head, and exactly.
    pub tag: (&'static str, &'static str),
    /// The same for a value that is JSON, if tags tell it from text. Otherwise only the schema does.
    pub json_tag: Option<(&'static str, &'static str)>,
    /// May come before and after a value, and is no part of it.
    pub padding: (&'static str, &'static str),
    pub close: &'static str,
    /// The exact text before and after `close`.
    pub around_close: (&'static str, &'static str),
    /// Ends the arguments.
    pub end: &'static str,
}

/// A reply as several messages, each with a header that says what it holds.
#[derive(Debug)]
pub(crate) struct Channels {
    /// The header of reasoning, after [`Self::START`].
    pub reasoning: &'static str,
    /// The header of the answer.
    pub answer: &'static str,
    /// Ends a message, but not the turn.
    pub end: &'static str,
    /// Whether a message to a function holds nothing but its arguments.
    pub addresses_calls: bool,
    /// The values of `reasoning_effort` that the model knows, if its template would print any.
    pub efforts: Option<&'static [&'static str]>,
}

impl Channels {
    /// Begins each message. The first one's is in the prompt.
    pub const START: &str = "<|start|>assistant";
    /// Ends a header.
    pub const BODY: &str = "<|message|>";

    /// Whether the parser needs to see this special token.
    pub fn uses(&self, marker: &str) -> bool {
        ["<|start|>", "<|channel|>", "<|constrain|>", Self::BODY, self.end].contains(&marker)
    }
}

impl Syntax {
    /// Whether the parser needs to see this special token.
    pub fn uses(&self, marker: &str) -> bool {
        let inside = match self.arguments {
            Arguments::Xml(elements) => vec![elements.tag.0, elements.close, elements.end],
            Arguments::Gemma => vec![GEMMA_QUOTE],
            Arguments::Json | Arguments::Python => Vec::new(),
        };
        let texts = [self.openers, self.leads, self.heads, self.closers, self.end.as_slice(), &inside];
        texts.into_iter().flatten().any(|text| text.contains(marker))
    }

    /// Whether a call to a function of this name can be read back.
    pub fn can_name(&self, name: &str) -> bool {
        let follower = self.spelling.head.split_once(NAME).and_then(|(_, rest)| rest.chars().next());
        !name.is_empty() && !name.contains(|c| ends_name(c) || Some(c) == follower)
    }
}
