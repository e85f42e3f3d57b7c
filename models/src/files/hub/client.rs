//! The two requests of a download.
//!
//! hf-hub's blocking client reads a file's version from a ranged GET and never times out. Mirrors
//! that are built for the Python client give the version only for a HEAD, so we ask as that does.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Request, Response};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may fetch a whole file before it sends the first byte.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 5;

pub(super) struct Client {
    agent: Agent,
    /// Stops at a redirect, whose headers are what describes a large file.
    direct: Agent,
    endpoint: String,
    token: Option<String>,
}

/// The version of a file that the Hub has now.
pub(super) struct Version {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("no such file")]
    Absent,
    #[error("no such model, or it needs a token: check the name and HF_TOKEN")]
    Denied,
    #[error("{0}")]
    Network(String),
    #[error("the server's answer has no valid {0}")]
    Header(&'static str),
    #[error("cannot write to the cache: {0}")]
    Cache(#[from] io::Error),
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let agent = |read_timeout| {
            with_tls(AgentBuilder::new())
                .user_agent(concat!("strata-graph/", env!("CARGO_PKG_VERSION")))
                .try_proxy_from_env(true)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .timeout_connect(TIMEOUT)
                .timeout_read(read_timeout)
        };
        let (agent, direct) =
            (agent(TRANSFER_TIMEOUT).build(), agent(TIMEOUT).redirects(0).build());
        Self { agent, direct, endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    pub fn version(&self, repository: &str, file: &str) -> Result<Version, Failure> {
        let mut url = format!("{}/{repository}/resolve/main/{file}", self.endpoint);
        for _ in 0..MAX_REDIRECTS {
            let answer = self.send(self.direct.head(&url))?;
            // A renamed repository redirects within the Hub, and a large file out of it.
            match answer.header("location").filter(|location| location.starts_with('/')) {
                Some(path) => url = format!("{}{path}", self.endpoint),
                None => return version_in(&answer),
            }
        }
        Err(Failure::Header("location"))
    }

    /// Appends the rest of the file to `partial`, and tells `progress` how much it then holds.
    pub fn resume(
        &self,
        repository: &str,
        file: &str,
        version: &Version,
        mut partial: &File,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Failure> {
        let mut done = partial.metadata()?.len();
        if done >= version.size {
            done = 0;
        }
        let url = format!("{}/{repository}/resolve/{}/{file}", self.endpoint, version.commit);
        let request = self.agent.get(&url);
        let answer = self.send(if done > 0 {
            request.set("Range", &format!("bytes={done}-"))
        } else {
            request
        })?;
        if answer.status() != 206 {
            done = 0;
        }
        partial.set_len(done)?;
        partial.seek(SeekFrom::Start(done))?;
        let (mut body, mut buffer) =
            (answer.into_reader().take(version.size - done), vec![0; 1 << 18]);
        while done < version.size {
            let len =
                body.read(&mut buffer).map_err(|error| Failure::Network(error.to_string()))?;
            if len == 0 {
                return Err(Failure::Network(format!("got {done} of {} bytes", version.size)));
            }
            partial.write_all(&buffer[..len])?;
            done += len as u64;
            progress(done);
        }
        Ok(partial.sync_all()?)
    }

    fn send(&self, request: Request) -> Result<Response, Failure> {
        let mut request = request.set("Accept-Encoding", "identity");
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {}", token.trim()));
        }
        request.call().map_err(|error| match error {
            ureq::Error::Status(404, _) => Failure::Absent,
            ureq::Error::Status(401 | 403, _) => Failure::Denied,
            // The library's message would quote the header, and so the token.
            error if error.kind() == ureq::ErrorKind::BadHeader => Failure::Denied,
            error => Failure::Network(error.to_string()),
        })
    }
}

#[cfg(any(windows, target_os = "macos"))]
fn with_tls(builder: AgentBuilder) -> AgentBuilder {
    match ureq::native_tls::TlsConnector::new() {
        Ok(tls) => builder.tls_connector(std::sync::Arc::new(tls)),
        // What is in the cache can still be used.
        Err(error) => {
            tracing::warn!("the system's TLS is not available, so downloads will fail: {error}");
            builder
        }
    }
}

/// Here ureq brings its own.
#[cfg(not(any(windows, target_os = "macos")))]
fn with_tls(builder: AgentBuilder) -> AgentBuilder {
    builder
}

fn version_in(answer: &Response) -> Result<Version, Failure> {
    let either = |first, second| answer.header(first).or(answer.header(second));
    // These become names of files in the cache.
    let name = |header, value: Option<&str>| {
        let value = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
        let value = value.filter(|value| !value.is_empty() && value.chars().all(is_plain));
        value.map(str::to_owned).ok_or(Failure::Header(header))
    };
    let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
    Ok(Version {
        commit: name("commit", answer.header("x-repo-commit"))?,
        etag: name("etag", either("x-linked-etag", "etag"))?,
        size: size.ok_or(Failure::Header("size"))?,
    })
}
