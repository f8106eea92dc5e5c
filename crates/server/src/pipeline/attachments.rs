//! Loads a chat's images, within the limits on their number and their memory.

use std::mem::take;

use futures_util::future::join_all;
use tailrace_prompt::{Chat, Part, PromptError, Role};

use super::{
    chat_input::{Attachment, ChatInput, ImageSource},
    fetch::{FetchError, Fetcher},
};
use crate::{ApiError, budget::Share};

const UNREADABLE: &str = "it could not be read";

impl ChatInput {
    /// Leaves only images that the model can be shown, and no more of them than `max_images`.
    pub(super) fn select_images(
        &mut self,
        takes_images: bool,
        max_images: usize,
        truncate: bool,
    ) -> Result<(), ApiError> {
        for attachment in take(&mut self.attachments) {
            let field = &attachment.field;
            match &attachment.source {
                Ok(_) if takes_images => self.attachments.push(attachment),
                Ok(_) => {
                    let refusal = ApiError::invalid(field, "this model takes no images").with_code("invalid_image");
                    self.give_up(&attachment, "this model reads only text", refusal)?;
                }
                Err(what) => {
                    let refusal =
                        ApiError::unsupported(field, format!("this server cannot read {what}; send text or images"));
                    self.give_up(&attachment, "this model cannot read it", refusal)?;
                }
            }
        }

        let count = self.attachments.len();
        let mut excess = count.saturating_sub(max_images);
        for attachment in take(&mut self.attachments) {
            if excess > 0 && (truncate || self.is_tool_output(&attachment)) {
                self.leave_note(&attachment, "the chat has too many images");
                excess -= 1;
            } else {
                self.attachments.push(attachment);
            }
        }
        if excess > 0 {
            return Err(PromptError::Image(format!(
                "the chat has {count} images, but the server's max_images is {max_images}; \
                 send fewer, or send \"truncation\": \"auto\" to leave out the oldest"
            ))
            .into());
        }
        Ok(())
    }

    /// Agents whose protocol allows no image in a result send it as the user, straight after.
    fn is_tool_output(&self, attachment: &Attachment) -> bool {
        let nearby = &self.chat.messages[attachment.message.saturating_sub(1)..=attachment.message];
        nearby.iter().any(|message| message.role == Role::Tool)
    }

    /// The shares stand for the downloaded files.
    pub(super) async fn download_images(&mut self, fetcher: &Fetcher) -> Result<Vec<Share>, ApiError> {
        let download = async |attachment: &Attachment| match &attachment.source {
            Ok(ImageSource::Url(url)) if !is_data_url(url) => Some(fetcher.fetch(url).await),
            _ => None,
        };
        let downloads = join_all(self.attachments.iter().map(download)).await;
        let mut shares = Vec::new();
        for (mut attachment, download) in take(&mut self.attachments).into_iter().zip(downloads) {
            match download {
                None => {}
                Some(Ok((bytes, share))) => {
                    attachment.source = Ok(ImageSource::Bytes(bytes.into()));
                    shares.push(share);
                }
                Some(Err(FetchError::NoRoom(error))) => return Err(error),
                Some(Err(error)) => {
                    let refusal = ApiError::invalid(&attachment.field, error).with_code("invalid_image_url");
                    self.give_up(&attachment, UNREADABLE, refusal)?;
                    continue;
                }
            }
            self.attachments.push(attachment);
        }
        Ok(shares)
    }

    /// Puts each image's file in the chat. Remote ones must have been downloaded.
    pub(super) fn unpack_images(&mut self) -> Result<(), ApiError> {
        for mut attachment in take(&mut self.attachments) {
            let bytes = match &attachment.source {
                Ok(ImageSource::Url(url)) => tailrace_prompt::parse_data_url(url.trim()).map(Into::into),
                Ok(ImageSource::Base64(text)) => tailrace_prompt::decode_base64(text).map(Into::into),
                Ok(ImageSource::Bytes(bytes)) => Ok(bytes.clone()),
                Err(_) => unreachable!("only images are selected"),
            };
            match (bytes, &mut self.chat.messages[attachment.message].content[attachment.part]) {
                (Ok(bytes), Part::Image(image)) => {
                    image.bytes = bytes;
                    attachment.source = Ok(ImageSource::Bytes(image.bytes.clone()));
                    self.attachments.push(attachment);
                }
                (Ok(_), Part::Text(_)) => unreachable!("a note has no attachment"),
                (Err(error), _) => self.give_up_on_file(&attachment, error)?,
            }
        }
        Ok(())
    }

    /// Runs `work` again without each image that it finds to be unusable.
    pub(super) fn without_bad_images<T>(
        &mut self,
        work: impl Fn(&Chat) -> Result<T, PromptError>,
    ) -> Result<Result<T, PromptError>, ApiError> {
        loop {
            match work(&self.chat) {
                Err(error @ PromptError::BadImage { number, .. }) => {
                    let attachment = self.attachments.remove(number - 1);
                    self.give_up_on_file(&attachment, error)?;
                }
                other => return Ok(other),
            }
        }
    }

    fn give_up_on_file(&mut self, attachment: &Attachment, error: PromptError) -> Result<(), ApiError> {
        self.give_up(attachment, UNREADABLE, ApiError::invalid(&attachment.field, error).with_code("invalid_image"))
    }
}

fn is_data_url(url: &str) -> bool {
    url.trim_start().get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}
