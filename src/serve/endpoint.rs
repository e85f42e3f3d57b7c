//! What sets one route that generates apart from the others, and how replies are sent.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::error::{Refusal, Result};
use super::fields::Fields;
use super::job::{Generator, Job};
use super::replies::{Delta, Replies, Usage};

/// How many events may wait for a slow reader before its tokens are left unparsed.
const BACKLOG: usize = 64;

/// The form of one route's requests and replies.
pub trait Endpoint: Sized + Send + 'static {
    /// Takes the fields that it knows. `model` is the name to answer under.
    fn read(fields: &mut Fields, generator: &Generator, model: String) -> Result<(Job, Self)>;

    /// Returns the response to a request that is not streamed.
    fn whole(self, replies: Vec<Delta>, usage: Usage) -> Response;

    /// Returns the first events of a stream.
    fn opening(&mut self, usage: Usage) -> Vec<Event>;

    /// Returns the events for what has been added to one reply.
    fn delta(&mut self, delta: Delta) -> Vec<Event>;

    /// Returns the last events of a stream.
    fn closing(&mut self, usage: Usage) -> Vec<Event>;

    fn failure(refusal: &Refusal) -> Event {
        Event::default().data(refusal.for_openai().to_string())
    }

    fn keep_alive() -> Event {
        Event::default().comment("keep-alive")
    }
}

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

type Sender = mpsc::Sender<Result<Event, Infallible>>;

async fn relay<E: Endpoint>(mut endpoint: E, mut replies: Replies, sender: &Sender) {
    send(sender, endpoint.opening(replies.usage)).await;
    let last = loop {
        match replies.next().await {
            Ok(Some(delta)) => send(sender, endpoint.delta(delta)).await,
            Ok(None) => break endpoint.closing(replies.usage),
            Err(refusal) => break vec![E::failure(&refusal)],
        }
    };
    // A client may send its next request the moment that it has the last event.
    drop(replies);
    send(sender, last).await;
}

async fn send(sender: &Sender, events: Vec<Event>) {
    for event in events {
        _ = sender.send(Ok(event)).await;
    }
}
