//! From a chat to a prompt that fits.

use tailrace_types::Prompt;

use crate::{
    Chat, Dropped, Limit, MessageStarts, Processor, PromptError, ReplyShape, boundaries,
    job::{Job, RenderedPrompt},
    text::unescape,
    truncation::truncate,
};

/// A tiny file can resize to millions of pixels, and a prompt may have no limit on its length.
const MAX_TILE_PIXELS: u64 = 256 << 20;

#[derive(Debug, Clone)]
pub struct Prepared {
    pub prompt: Prompt,
    pub dropped: Dropped,
    pub message_starts: MessageStarts,
    /// For [`Processor::chat_parser`] and [`Processor::constraint`].
    pub reply: ReplyShape,
}

/// What a chat's images will take, in bytes, as far as their headers tell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ImageMemory {
    /// For as long as the prompt lives.
    pub tiles: usize,
    /// Besides that, while the largest is decoded.
    pub decoding: usize,
}

impl Processor {
    /// Renders and tokenises a chat. No image is decoded until the prompt is known to fit.
    pub fn prepare(&self, chat: &Chat, limit: Limit<'_>) -> Result<Prepared, PromptError> {
        let job = Job::new(self, chat)?;
        let (rendered, dropped) = match job.render_from(job.instructions, limit) {
            Err(error) if error.is_too_long() && limit.truncate => truncate(&job, limit)?,
            whole => (whole?, Dropped::default()),
        };
        let reply = job.template.reply_shape(chat, &rendered.text);
        let (prompt, message_starts) = with_images(&job, &rendered, limit)?;
        Ok(Prepared { prompt, dropped, message_starts, reply })
    }

    pub fn image_memory(&self, chat: &Chat) -> Result<ImageMemory, PromptError> {
        let images = Job::new(self, chat)?.images;
        Ok(ImageMemory {
            tiles: images.iter().map(|image| 3 * image.pixels() as usize).sum(),
            decoding: images.iter().map(|image| image.decoding_bytes()).max().unwrap_or(0),
        })
    }

    /// Bounds the decoded images that are kept for later turns.
    pub fn keep_tiles_within(&self, bytes: usize) {
        if let Ok(vision) = self.vision() {
            vision.recent.set_max_bytes(bytes);
        }
    }

    /// The template's text, with one placeholder for each image.
    pub fn render(&self, chat: &Chat) -> Result<String, PromptError> {
        let messages: Vec<_> = chat.messages.iter().collect();
        Ok(unescape(&self.template(chat)?.render(&self.literals, chat, &messages, chat.ending)?))
    }
}

/// Decodes the images, and expands each placeholder into its image's tokens.
fn with_images(job: &Job, rendered: &RenderedPrompt, limit: Limit<'_>) -> Result<(Prompt, MessageStarts), PromptError> {
    let tokens = &rendered.encoded.tokens;
    let placeholder = job.processor.vision().ok().map(|vision| vision.placeholder);
    let places: Vec<_> = (0..tokens.len()).filter(|&index| Some(tokens[index]) == placeholder).collect();
    if places.len() != rendered.images.len() {
        return Err(PromptError::Image(format!(
            "the model's chat template gives a place to {} images, but the messages hold {}",
            places.len(),
            rendered.images.len()
        )));
    }

    let pixels: u64 = rendered.images.iter().map(|image| image.pixels()).sum();
    if pixels > MAX_TILE_PIXELS {
        return Err(PromptError::Image(format!(
            "the images resize to {pixels} pixels in all, but a request may have {MAX_TILE_PIXELS}; \
             send fewer, or use `detail: low`"
        )));
    }

    let mut prompt = Prompt::from(Vec::with_capacity(rendered.token_count));
    let mut done = 0;
    for (&place, image) in places.iter().zip(&rendered.images) {
        limit.check_wanted()?;
        prompt.tokens.extend(&tokens[done..place]);
        prompt.tiles.extend(job.processor.vision()?.append(image, &mut prompt.tokens)?);
        done = place + 1;
    }
    prompt.tokens.extend(&tokens[done..]);

    let expanded = |count: usize| {
        let inside = &rendered.images[..places.partition_point(|&place| place < count)];
        count + inside.iter().map(|image| image.token_count() - 1).sum::<usize>()
    };
    let (preamble, boundaries) = boundaries::find(job, rendered);
    prompt.preamble = expanded(preamble);
    prompt.boundaries = boundaries.into_iter().map(expanded).collect();
    Ok((prompt, MessageStarts::find(job, rendered, expanded)))
}
