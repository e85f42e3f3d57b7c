//! The trait of the routes that generate text, and the streaming that they share.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::ReplyDelta;
use crate::serve::generation::replies::{Replies, TokenUsage};
use crate::serve::request::fields::JsonFields;

/// How many events may wait for a slow reader before its tokens are left unparsed.
const BACKLOG: usize = 64;

/// A route that generates text: how it reads a request, and how it writes the replies.
pub trait Endpoint: Sized + Send + 'static {
    /// Reads a request, and takes the fields that it knows. `model` is the name to answer under.
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)>;

    /// Returns the response to a request that is not streamed.
    fn response(self, replies: Vec<ReplyDelta>, usage: TokenUsage) -> Response;

    /// Returns the first events of a stream.
    fn first_events(&mut self, usage: TokenUsage) -> Vec<Event>;

    /// Returns the events for what has been added to one reply.
    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event>;

    /// Returns the last events of a stream.
    fn last_events(&mut self, usage: TokenUsage) -> Vec<Event>;

    /// Returns the events that end a stream after an error.
    fn error_events(&mut self, error: &ApiError) -> Vec<Event> {
        vec![Event::default().data(error.for_openai().to_string())]
    }

    /// Returns the event that a silent stream sends to keep its connection open.
    fn keep_alive() -> Event {
        Event::default().comment("keep-alive")
    }
}

/// Returns a response that sends the replies as server-sent events.
pub fn stream<E: Endpoint>(endpoint: E, replies: Replies, keep_alive: Duration) -> Response {
    let (sender, events) = mpsc::channel(BACKLOG);
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = relay(endpoint, replies, &sender) => {}
        }
    });
    let keep_alive = KeepAlive::new().interval(keep_alive).event(E::keep_alive());
    // The header keeps nginx from holding the stream back.
    let events = Sse::new(ReceiverStream::new(events)).keep_alive(keep_alive);
    ([("x-accel-buffering", "no")], events).into_response()
}

/// The sending end of a response's stream of events.
type EventSender = mpsc::Sender<Result<Event, Infallible>>;

async fn relay<E: Endpoint>(mut endpoint: E, mut replies: Replies, sender: &EventSender) {
    send(sender, endpoint.first_events(replies.usage)).await;
    let last = loop {
        match replies.next().await {
            Ok(Some(delta)) => send(sender, endpoint.delta_events(delta)).await,
            Ok(None) => break endpoint.last_events(replies.usage),
            Err(error) => break endpoint.error_events(&error),
        }
    };
    // A client may send its next request the moment that it has the last event.
    drop(replies);
    send(sender, last).await;
}

async fn send(sender: &EventSender, events: Vec<Event>) {
    for event in events {
        _ = sender.send(Ok(event)).await;
    }
}
