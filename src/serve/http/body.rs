//! Reads the body of a request, within a deadline and a memory budget that all uploads share.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_stream::StreamExt;

use crate::serve::error::{ApiError, Result};
use crate::serve::state::AppState;

/// The budget holds this many bodies of the largest size.
const LARGEST_BODIES: usize = 4;
/// This much of each body is outside the budget, so that small requests never wait for it.
const UNCOUNTED_BYTES: usize = 64 << 10;
/// How long an upload waits for room in the budget.
const BUDGET_WAIT: Duration = Duration::from_secs(5);
/// An upload has to send this much to renew its deadline, so a trickle counts as a stall.
const PROGRESS_BYTES: usize = 16 << 10;

/// Returns the budget, which has a permit for each byte.
pub fn budget(max_body: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(max_body.saturating_mul(LARGEST_BODIES).min(Semaphore::MAX_PERMITS)))
}

/// A whole body, which holds its share of the budget until it is dropped.
#[derive(Default)]
pub struct RequestBody {
    pub bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Arc<AppState>> for RequestBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self> {
        let declared = request.body().size_hint().lower().try_into().unwrap_or(usize::MAX);
        let mut body = request.into_body().into_data_stream();
        let upload = Self::read(&mut body, declared, app).await;
        if upload.as_ref().is_err_and(|error| error.status != StatusCode::REQUEST_TIMEOUT) {
            // Most clients read the response only once they have sent the whole body.
            let discard = async { while let Some(Ok(_)) = body.next().await {} };
            _ = before_deadline(app, discard).await;
        }
        upload
    }
}

impl RequestBody {
    /// `declared` is the body's `Content-Length`, or 0 if it has none.
    async fn read(body: &mut BodyDataStream, declared: usize, app: &AppState) -> Result<Self> {
        let mut upload = Self::default();
        let limit = app.options.max_body;
        loop {
            let has_ended = before_deadline(app, upload.read_more(body)).await??;
            if upload.bytes.len() > limit {
                let message = format!("the body is over the limit of {limit} bytes");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            if upload.bytes.len() > UNCOUNTED_BYTES {
                // Uploads that each held a part of what they need would wait for one another.
                upload.reserve(upload.bytes.len().max(declared.min(limit)), app).await?;
            }
            if has_ended {
                return Ok(upload);
            }
        }
    }

    /// Reads at least [`PROGRESS_BYTES`] or the rest, and returns whether the body has ended.
    async fn read_more(&mut self, body: &mut BodyDataStream) -> Result<bool> {
        let enough = self.bytes.len() + PROGRESS_BYTES;
        while self.bytes.len() < enough {
            let Some(chunk) = body.next().await else { return Ok(true) };
            self.bytes.extend_from_slice(&chunk.map_err(|error| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))
            })?);
        }
        Ok(false)
    }

    /// Takes from the budget what a body of `len` bytes still lacks.
    async fn reserve(&mut self, len: usize, app: &AppState) -> Result<()> {
        let held = self.permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let needed = len.saturating_sub(UNCOUNTED_BYTES + held);
        let permit = app.body_budget.clone().acquire_many_owned(needed as u32);
        let Ok(Ok(mut permit)) = timeout(BUDGET_WAIT, app.pressure.wait_for(permit)).await else {
            return Err(ApiError::busy("too many large requests are being uploaded; try again"));
        };
        self.permit.take().into_iter().for_each(|earlier| permit.merge(earlier));
        self.permit = Some(permit);
        Ok(())
    }
}

/// Waits for `read`, unless the client stalls for too long.
async fn before_deadline<T>(app: &AppState, read: impl Future<Output = T>) -> Result<T> {
    let result = tokio::select! {
        biased;
        result = timeout(app.options.client_timeout, read) => result.ok(),
        () = app.pressure.after_grace() => None,
    };
    result.ok_or_else(|| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving"))
}
