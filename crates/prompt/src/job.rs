//! A chat on its way to becoming a prompt.

use crate::{
    Chat, Ending, Limit, Message, Part, Processor, PromptError, images::Planned, limit::MAX_BYTES_PER_TOKEN,
    template::Template, text::Encoded,
};

/// A chat, with what stays the same whichever of its messages are kept.
pub(crate) struct Job<'a> {
    pub processor: &'a Processor,
    pub template: &'a Template,
    pub chat: &'a Chat,
    pub images: Vec<Planned<'a>>,
    /// How many system and developer messages open the chat.
    pub instructions: usize,
}

/// A prompt whose images are still single placeholders.
pub(crate) struct RenderedPrompt<'a> {
    pub messages: Vec<&'a Message>,
    pub text: String,
    pub encoded: Encoded,
    pub images: Vec<&'a Planned<'a>>,
    /// With the images expanded.
    pub token_count: usize,
}

impl<'a> Job<'a> {
    pub fn new(processor: &'a Processor, chat: &'a Chat) -> Result<Self, PromptError> {
        let template = processor.template(chat)?;
        let images = chat.messages.iter().flat_map(|message| &message.content).filter_map(Part::image).zip(1..);
        let images = images
            .map(|(image, number)| processor.vision()?.plan(image, number, &processor.tokenizer))
            .collect::<Result<_, _>>()?;
        let instructions = chat.messages.iter().take_while(|message| message.role.instructs()).count();
        Ok(Self { processor, template, chat, images, instructions })
    }

    pub fn render(&self, messages: &[&Message], ending: Ending) -> Result<String, PromptError> {
        let text = self.template.render(&self.processor.literals, self.chat, messages, ending)?;
        Ok(if self.images.is_empty() { text } else { self.processor.vision()?.with_margins(text) })
    }

    /// The opening instructions, then the messages from `start` on.
    pub fn render_from(&self, start: usize, limit: Limit<'_>) -> Result<RenderedPrompt<'_>, PromptError> {
        let all = &self.chat.messages;
        let messages: Vec<_> = all[..self.instructions].iter().chain(&all[start..]).collect();
        // Rendering copies the text several times, so what cannot fit is refused first. A message takes a token.
        limit.check_size(messages.iter().map(|message| message.text_bytes() + MAX_BYTES_PER_TOKEN).sum())?;
        limit.check_wanted()?;
        let images: Vec<_> = self.images[..self.images_before(self.instructions)]
            .iter()
            .chain(&self.images[self.images_before(start)..])
            .collect();

        let text = self.render(&messages, self.chat.ending)?;
        let encoded = self.processor.tokenizer.encode(&text, limit)?;
        let token_count = encoded.tokens.len() + images.iter().map(|image| image.token_count() - 1).sum::<usize>();
        limit.check_length(token_count)?;
        Ok(RenderedPrompt { messages, text, encoded, images, token_count })
    }

    pub fn images_before(&self, message: usize) -> usize {
        self.chat.messages[..message].iter().flat_map(|message| &message.content).filter_map(Part::image).count()
    }
}
