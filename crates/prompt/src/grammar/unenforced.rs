//! The keywords of a request's schemas that its grammar leaves out.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{ReplyShape, Rules, ToolChoice};

/// Proxies commonly allow 4 KiB for all of a reply's headers.
const MAX_SUMMARY_BYTES: usize = 2000;
const MAX_NAME_BYTES: usize = 64;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'%').add(b'#').add(b'"');

/// Each entry is the tool's name, if it is a tool's, then `#` and a JSON pointer to the keyword.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Unenforced(BTreeSet<String>);

impl Unenforced {
    pub(super) fn add(&mut self, tool: Option<&str>, pointer: &str) {
        let tool = shortened(tool.unwrap_or_default());
        self.0.insert(format!("{}#{}", utf8_percent_encode(&tool, ESCAPED), utf8_percent_encode(pointer, ESCAPED)));
    }

    /// Adds the grammar of each custom tool that the reply may call. A request with no constraint can have these too.
    pub fn add_tool_grammars(&mut self, reply: &ReplyShape, rules: &Rules) {
        let is_barred = |name: &str| matches!(&rules.tool_choice, ToolChoice::Named(named) if named != name);
        let tools = reply.callable(rules).into_iter().flat_map(|toolbox| toolbox.tools.iter());
        for tool in tools.filter(|tool| tool.has_grammar && !is_barred(&tool.name)) {
            self.add(Some(&tool.name), "/format");
        }
    }

    /// In printable ASCII: the entries that fit in a header, then a count of the rest. `None` if there are none.
    pub fn summary(&self) -> Option<String> {
        // If some must be left out, every keyword is still named once.
        let mut keywords = BTreeSet::new();
        let (first, repeated): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|&entry| keywords.insert(entry.rsplit('/').next()));
        let mut bytes = 0;
        let fits = |entry: &&String| {
            bytes += entry.len() + 2;
            bytes <= MAX_SUMMARY_BYTES
        };
        let mut entries: Vec<_> = first.into_iter().chain(repeated).take_while(fits).cloned().collect();
        if entries.len() < self.0.len() {
            entries.push(format!("and {} more", self.0.len() - entries.len()));
        }
        (!entries.is_empty()).then(|| entries.join(", "))
    }
}

/// A name that the client chose may be of any length.
pub(super) fn shortened(name: &str) -> String {
    let kept = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    if kept.len() < name.len() { format!("{kept}...") } else { name.into() }
}
