//! What a rendered prompt implies about its reply.

use super::Template;
use crate::{
    Chat, Ending, Part, ReasoningEffort, ReplyShape,
    reply::{Thinking, Toolbox},
};

impl Template {
    pub fn reply_shape(&self, chat: &Chat, prompt: &str) -> ReplyShape {
        let tools = (!chat.tools.is_empty()).then(|| Toolbox {
            tools: chat.tools.as_slice().into(),
            syntax: self.syntax,
            offered: self.takes_tools,
        });
        let (open, close) = if self.mentions("[THINK]") { ("[THINK]", "[/THINK]") } else { ("<think>", "</think>") };
        let new_turn = chat.ending != Ending::Continue;
        let begun = if new_turn {
            prompt.trim_end().ends_with(open)
        } else {
            let text: String =
                chat.messages.last().iter().flat_map(|last| &last.content).filter_map(Part::text).collect();
            text.rfind(open) > text.rfind(close)
        };
        let may_begin = new_turn && !prompt.trim_end().ends_with(close);
        let thinking = (begun || may_begin).then(|| Thinking {
            open,
            close,
            begun,
            trained: begun || self.mentions(open) || self.mentions(close),
            budget: (begun && chat.reasoning_effort == Some(ReasoningEffort::None)).then_some(0),
        });
        ReplyShape { tools, thinking, new_turn }
    }
}
