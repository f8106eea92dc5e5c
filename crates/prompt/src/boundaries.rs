//! Finds the prefixes of a prompt that later requests will share.
//!
//! Templates rewrite earlier turns as a chat grows: they strip reasoning, or move the tools. So the likely next
//! requests are rendered and compared with this one, which takes four renderings however long the chat is.

use crate::{
    Ending, Message, Role,
    job::{Job, RenderedPrompt},
};

/// No template puts more tokens than this between one message's end marker and the next one's text.
const HEADER_TOKENS: usize = 12;

/// The preamble and the boundaries, as counts of the prompt's tokens.
pub(crate) fn find(job: &Job, prompt: &RenderedPrompt) -> (usize, Vec<usize>) {
    let other = |role| Message::text(role, "\u{fdd1}");
    let user = other(Role::User);
    let assistant = other(Role::Assistant);
    let messages = prompt.messages.as_slice();
    let shared = |head: &[&Message], tail: &[&Message], ending| {
        let text = job.render(&[head, tail].concat(), ending).ok()?;
        let bytes = text.bytes().zip(prompt.text.bytes()).take_while(|(a, b)| a == b).count();
        Some(prompt.encoded.count_until(bytes))
    };
    let shared_messages =
        |head, tail: &[&Message]| shared(head, tail, Ending::NewTurn).map(|count| message_end(job, prompt, count));

    let preamble = shared_messages(&messages[..job.instructions], &[&user]).unwrap_or(0);
    let mut boundaries = vec![preamble];
    if let Some((&last, earlier)) = messages.split_last() {
        let edited = Message { content: user.content.clone(), ..last.clone() };
        boundaries.extend(shared_messages(earlier, &[&edited]));
        if job.chat.ending != Ending::Continue {
            let closed = shared(messages, &[], Ending::Closed);
            let answered = if last.role == Role::Assistant { &[&user][..] } else { &[&assistant, &user] };
            let next_turn = shared(messages, answered, Ending::NewTurn).filter(|&count| Some(count) < closed);
            boundaries.extend(closed.into_iter().chain(next_turn.map(|count| message_end(job, prompt, count))));
        }
    }
    boundaries.retain(|&count| count > 0);
    boundaries.sort_unstable();
    boundaries.dedup();
    (preamble, boundaries)
}

/// Steps back from `count` over a message's header, whose last token could merge with different text after it.
fn message_end(job: &Job, prompt: &RenderedPrompt, count: usize) -> usize {
    let vocabulary = &job.processor.tokenizer.vocabulary;
    let tokens = &prompt.encoded.tokens[..count];
    let nearby = || (count.saturating_sub(HEADER_TOKENS)..count).rev();
    if let Some(marker) = nearby().find(|&index| job.processor.stop_tokens.contains(&tokens[index])) {
        let blank = |token: &&u32| vocabulary.bytes(**token).trim_ascii().is_empty();
        return marker + 1 + tokens[marker + 1..].iter().take_while(blank).count();
    }
    nearby().find(|&index| vocabulary.is_added(tokens[index])).unwrap_or(count.saturating_sub(1))
}
