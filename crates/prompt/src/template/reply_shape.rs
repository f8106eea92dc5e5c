//! What a rendered prompt implies about its reply.

use super::Template;
use crate::{
    Chat, Ending, Part, ReasoningEffort, ReplyShape,
    reply::{Channels, Thinking, Toolbox},
};

/// What opens and closes reasoning, for a template that mentions either. Any other has `<think>`.
const THINK_MARKERS: [(&str, &str); 3] =
    [("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"), ("<seed:think>", "</seed:think>")];

impl Template {
    pub fn reply_shape(&self, chat: &Chat, prompt: &str) -> ReplyShape {
        let tools = (!chat.tools.is_empty()).then(|| Toolbox {
            tools: chat.tools.as_slice().into(),
            syntax: self.syntax,
            offered: self.takes_tools,
        });
        let channels = self.syntax.channels;
        let thinking = channels.map_or_else(|| self.think_block(chat, prompt), |channels| channel(channels, chat));
        ReplyShape { tools, thinking, channels, new_turn: chat.ending != Ending::Continue }
    }

    fn think_block(&self, chat: &Chat, prompt: &str) -> Option<Thinking> {
        let own = THINK_MARKERS.into_iter().find(|(open, close)| self.mentions(open) || self.mentions(close));
        let (open, close) = own.unwrap_or(("<think>", "</think>"));
        let new_turn = chat.ending != Ending::Continue;
        let begun = if new_turn {
            prompt.trim_end().ends_with(open)
        } else {
            let text: String =
                chat.messages.last().iter().flat_map(|last| &last.content).filter_map(Part::text).collect();
            text.rfind(open) > text.rfind(close)
        };
        let may_begin = new_turn && !prompt.trim_end().ends_with(close);
        (begun || may_begin).then(|| Thinking {
            open,
            close,
            after: "",
            begun,
            trained: begun || self.mentions(open) || self.mentions(close),
            budget: (begun && chat.reasoning_effort == Some(ReasoningEffort::None)).then_some(0),
        })
    }
}

/// The model chooses its first channel, and no template can turn reasoning off.
fn channel(channels: &Channels, chat: &Chat) -> Option<Thinking> {
    (chat.ending != Ending::Continue).then(|| Thinking {
        open: channels.reasoning,
        close: channels.end,
        after: Channels::START,
        begun: false,
        trained: true,
        budget: (chat.reasoning_effort == Some(ReasoningEffort::None)).then_some(0),
    })
}
