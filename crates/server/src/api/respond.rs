//! Sends a generation to the client, whole or as server-sent events.

use std::{
    convert::Infallible,
    io::{BufWriter, Write},
    time::Duration,
};

use axum::{
    Json,
    body::Body,
    http::header,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::format::unenforced_header;
use crate::{ApiError, Generation, Update, Usage, app::App};

/// Stops nginx from holding a stream back.
pub(super) const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");
const SMALL_REPLY: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;

/// One protocol's spelling of a reply. A stream is `open`, any number of `update`, then `close` or `fail`.
pub(super) trait Writer: Send + 'static {
    type Whole: Serialize + Send;

    /// Takes one update for each choice.
    fn whole(self, replies: Vec<Update>, usage: Usage) -> Self::Whole;
    fn open(&mut self, generation: &Generation) -> Vec<Event>;
    fn update(&mut self, update: Update) -> Vec<Event>;
    fn close(&mut self, usage: Usage) -> Vec<Event>;
    fn fail(&mut self, error: &ApiError) -> Vec<Event>;
}

/// If the client leaves, this future or the stream is dropped, and the generation with it.
pub(super) async fn respond(
    app: &App,
    mut generation: Generation,
    mut writer: impl Writer,
    streamed: Option<bool>,
) -> Result<Response, ApiError> {
    let unenforced = unenforced_header(generation.unenforced());
    if streamed != Some(true) {
        let replies = generation.collect().await?;
        let whole = writer.whole(replies, generation.usage());
        return Ok((unenforced, whole_reply(whole, generation)?).into_response());
    }
    let interval = app.config.progress_interval;
    let opening = writer.open(&generation);
    let rest = stream::unfold(Some((generation, writer)), move |state| async move {
        let (mut generation, mut writer) = state?;
        let (events, more) = next_events(&mut generation, &mut writer, interval).await;
        Some((events, more.then_some((generation, writer))))
    });
    let events = stream::iter([opening]).chain(rest).flat_map(stream::iter).map(Ok::<_, Infallible>);
    Ok((unenforced, [UNBUFFERED], Sse::new(events)).into_response())
}

pub(super) fn whole_reply(
    reply: impl Serialize + Send + 'static,
    generation: Generation,
) -> Result<Response, ApiError> {
    if generation.held_bytes() <= SMALL_REPLY { Ok(Json(reply).into_response()) } else { in_pieces(reply, generation) }
}

/// Writes the JSON only as fast as the client reads it. The generation's memory stands for the reply until then.
fn in_pieces(reply: impl Serialize + Send + 'static, generation: Generation) -> Result<Response, ApiError> {
    let (reader, writer) = tokio::io::duplex(PIECE_BYTES);
    let mut writer = BufWriter::with_capacity(PIECE_BYTES, SyncIoBridge::new(writer));
    let write = move || {
        // It fails only if the client has left.
        _ = serde_json::to_writer(&mut writer, &reply).map(|()| writer.flush());
        drop(generation);
    };
    // A thread of its own, because slow readers would use up the runtime's.
    std::thread::Builder::new().spawn(write).map_err(ApiError::internal)?;
    let body = Body::from_stream(ReaderStream::with_capacity(reader, PIECE_BYTES));
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// The next events, and whether more will follow.
async fn next_events(generation: &mut Generation, writer: &mut impl Writer, interval: Duration) -> (Vec<Event>, bool) {
    match tokio::time::timeout(interval, generation.next()).await {
        Ok(Some(Ok(update))) => (writer.update(update), true),
        Ok(Some(Err(error))) => (writer.fail(&error), false),
        Ok(None) => (writer.close(generation.usage()), false),
        Err(_) => {
            let (computed, total) = generation.progress();
            (vec![Event::default().comment(format!("prefill {computed}/{total}"))], true)
        }
    }
}

/// An event with no name, as Chat Completions sends them.
pub(super) fn data(payload: impl Serialize) -> Event {
    Event::default().json_data(payload).expect("wire types have only string keys")
}

/// An event named after its `type`, as the Responses and Messages APIs send them.
pub(super) fn named(payload: &Value) -> Event {
    Event::default().event(payload["type"].as_str().unwrap_or_default()).data(payload.to_string())
}
