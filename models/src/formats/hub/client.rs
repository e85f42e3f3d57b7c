//! The requests of a download: the list of files, a HEAD that describes one, and a GET for it.
//!
//! The hf-hub crate (1.0) neither resumes a download nor checks its hash, and it brings an async
//! runtime and Xet, so ureq carries the requests. Redirects are followed here, because the Hub
//! describes a large file in the headers of a redirect, and each host needs its own choice of
//! proxy and token.

use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use serde::Deserialize;
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};
use url::Url;

use super::quantization::Files;
use super::{is_commit, proxy};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may fetch a whole file before it sends the first byte.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_LISTING_BYTES: u64 = 64 << 20;

const COMMIT: &str = "x-repo-commit";
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

/// An HTTP client for one endpoint of the Hub. It sends the token to that host alone.
pub(super) struct HubClient {
    endpoint: Url,
    token: Option<String>,
    /// One for each proxy and read timeout, made when first needed.
    agents: HashMap<(Option<String>, Duration), Agent>,
}

/// A file at one commit.
pub(super) struct RemoteFile {
    pub file: String,
    pub commit: String,
    pub etag: String,
    pub size: u64,
    url: Url,
}

/// What the Hub tells of a repository at one revision.
#[derive(Deserialize)]
struct Listing {
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
    size: Option<u64>,
}

/// The reason that a request or a download has failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum HubError {
    #[error("no such file")]
    Absent,
    #[error("no such revision")]
    NoRevision,
    #[error("no such model, or it needs a token: check the name and HF_TOKEN")]
    Denied,
    #[error("{0}")]
    Unreachable(String),
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("the server answered {status}{}", asked_wait(.retry_after))]
    Busy { status: u16, retry_after: Option<Duration> },
    #[error("the server answered {0}")]
    Status(u16),
    #[error("the server's answer has no valid {0}")]
    Header(&'static str),
    #[error("the server redirects more than {MAX_REDIRECTS} times")]
    Redirects,
    #[error("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not the URL of a proxy")]
    Proxy,
    #[error("what the server sends does not match the file's hash")]
    Damaged,
    #[error("it needs {needed} of disk space, and {free} is free; make room, or set HF_HUB_CACHE")]
    DiskFull { needed: ByteSize, free: ByteSize },
    #[error("cannot write to the cache: {0}")]
    Cache(#[from] io::Error),
}

fn asked_wait(wait: &Option<Duration>) -> String {
    wait.map_or(String::new(), |wait| format!(", and asks to wait {} s", wait.as_secs()))
}

impl HubError {
    pub fn broken(cause: impl ToString) -> Self {
        Self::Broken(cause.to_string())
    }

    /// Returns whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Broken(_) | Self::Busy { .. })
    }
}

/// Counts the failures in a row, and waits longer after each.
#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits until it is time to try again, or gives `failure` back if that is of no use.
    pub fn wait(&mut self, file: &str, failure: HubError) -> Result<(), HubError> {
        let wait = match failure {
            HubError::Busy { retry_after: Some(wait), .. } => wait,
            _ => FIRST_WAIT * 2_u32.pow(self.retries),
        };
        if !failure.is_transient() || self.retries == MAX_RETRIES || wait > MAX_WAIT {
            return Err(failure);
        }
        tracing::warn!("retrying {file}: {failure}");
        std::thread::sleep(wait);
        self.retries += 1;
        Ok(())
    }
}

impl HubClient {
    /// Returns `None` if `endpoint` is not an http or https URL.
    pub fn new(endpoint: &str, token: Option<String>) -> Option<Self> {
        let endpoint = Url::parse(endpoint).ok().filter(is_http)?;
        Some(Self { endpoint, token, agents: HashMap::new() })
    }

    /// Asks for a file's commit, etag and size, and retries if the server is busy.
    pub fn describe(
        &mut self,
        repository: &str,
        revision: &str,
        file: &str,
    ) -> Result<RemoteFile, HubError> {
        self.retry(file, |client| client.describe_once(repository, revision, file))
    }

    /// Asks for the names and sizes of a repository's files, and retries if the server is busy.
    pub fn list(&mut self, repository: &str, revision: &str) -> Result<Files, HubError> {
        let path = ["api", "models"].into_iter().chain(repository.split('/'));
        let mut url = self.url_of(path.chain(["revision", revision]));
        url.set_query(Some("blobs=true"));
        let text = self.retry(repository, |client| {
            let body = client.follow(Method::GET, url.clone(), None, |_| false)?.into_body();
            let mut text = Vec::new();
            let mut reader = body.into_reader().take(MAX_LISTING_BYTES);
            reader.read_to_end(&mut text).map_err(HubError::broken)?;
            Ok(text)
        })?;
        let listing: Listing =
            serde_json::from_slice(&text).map_err(|_| HubError::Header("list of files"))?;
        Ok(listing.siblings.into_iter().map(|x| (x.rfilename, x.size.unwrap_or(0))).collect())
    }

    fn retry<T>(
        &mut self,
        file: &str,
        request: impl Fn(&mut Self) -> Result<T, HubError>,
    ) -> Result<T, HubError> {
        let mut backoff = Backoff::default();
        loop {
            match request(self) {
                Ok(answer) => return Ok(answer),
                // Without a network, what is in the cache should open at once.
                Err(failure @ HubError::Unreachable(_)) => return Err(failure),
                Err(failure) => backoff.wait(file, failure)?,
            }
        }
    }

    fn describe_once(
        &mut self,
        repository: &str,
        revision: &str,
        file: &str,
    ) -> Result<RemoteFile, HubError> {
        // The Hub's own words count, and not those of the storage that it redirects to.
        let mut first = HeaderMap::new();
        let url = self.url(repository, revision, file);
        let last = self.follow(Method::HEAD, url, None, |headers| {
            for name in [COMMIT, LINKED_ETAG, LINKED_SIZE] {
                if let Some(value) = headers.get(name) {
                    first.entry(name).or_insert(value.clone());
                }
            }
            first.len() == 3
        })?;
        let either = |linked, plain| header(&first, linked).or(header(last.headers(), plain));
        let commit = plain_name(header(&first, COMMIT)).ok_or(HubError::Header("commit"))?;
        if is_commit(revision) && commit != revision {
            return Err(HubError::NoRevision);
        }
        let size = either(LINKED_SIZE, "content-length").and_then(|size| size.parse().ok());
        Ok(RemoteFile {
            file: file.to_owned(),
            etag: plain_name(either(LINKED_ETAG, "etag")).ok_or(HubError::Header("etag"))?,
            size: size.ok_or(HubError::Header("size"))?,
            url: self.url(repository, &commit, file),
            commit,
        })
    }

    /// Returns a reader of that range of the file, which may end early.
    pub fn open(
        &mut self,
        remote: &RemoteFile,
        range: Range<u64>,
    ) -> Result<impl Read + use<>, HubError> {
        let wanted = match (range.start, range.end == remote.size) {
            (0, true) => None,
            (start, true) => Some(format!("bytes={start}-")),
            (start, false) => Some(format!("bytes={start}-{}", range.end - 1)),
        };
        let response =
            self.follow(Method::GET, remote.url.clone(), wanted.as_deref(), |_| false)?;
        // A server is free to ignore the range, and send the file from its start.
        let start = match (response.status().as_u16(), header(response.headers(), "content-range"))
        {
            (206, Some(sent)) => first_byte(sent),
            (206, None) => Some(range.start),
            _ => Some(0),
        };
        let unwanted = start.and_then(|start| range.start.checked_sub(start));
        let unwanted = unwanted.ok_or(HubError::Header("range"))?;
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(unwanted), &mut io::sink()).map_err(HubError::broken)?;
        Ok(body.take(range.end - range.start))
    }

    fn url(&self, repository: &str, revision: &str, file: &str) -> Url {
        self.url_of(repository.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn url_of<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// Follows redirects to their end, or until `is_enough` accepts the headers of one.
    fn follow(
        &mut self,
        method: Method,
        mut url: Url,
        range: Option<&str>,
        mut is_enough: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<Response<Body>, HubError> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&method, &url, range)?;
            if is_enough(response.headers()) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = header(response.headers(), "location").and_then(|next| url.join(next).ok());
            url = next.filter(is_http).ok_or(HubError::Header("location"))?;
        }
        Err(HubError::Redirects)
    }

    fn send(
        &mut self,
        method: &Method,
        url: &Url,
        range: Option<&str>,
    ) -> Result<Response<Body>, HubError> {
        let mut request = Request::builder()
            .method(method)
            .uri(url.as_str())
            .header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", range);
        }
        if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(url)) {
            let value = HeaderValue::try_from(format!("Bearer {token}"));
            request = request.header("authorization", value.map_err(|_| HubError::Denied)?);
        }
        let request = request.body(()).map_err(|_| HubError::Header("location"))?;
        let timeout = if method == Method::HEAD { TIMEOUT } else { TRANSFER_TIMEOUT };
        let response = self.agent(url, timeout)?.run(request).map_err(|error| {
            use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
            let breaks = [BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof];
            match error {
                ureq::Error::Io(error) if breaks.contains(&error.kind()) => HubError::broken(error),
                error => {
                    let host = url.host_str().unwrap_or_default();
                    HubError::Unreachable(format!("cannot reach {host}: {error}"))
                }
            }
        })?;
        match (response.status().as_u16(), header(response.headers(), "x-error-code")) {
            (100..=399, _) => Ok(response),
            (404, Some("RevisionNotFound")) => Err(HubError::NoRevision),
            (401 | 403, _) | (404, Some("RepoNotFound")) => Err(HubError::Denied),
            (404, _) => Err(HubError::Absent),
            (status @ (408 | 429 | 500..), _) => {
                let retry_after = header(response.headers(), "retry-after").and_then(parse_wait);
                Err(HubError::Busy { status, retry_after })
            }
            (status, _) => Err(HubError::Status(status)),
        }
    }

    /// Returns whether `url` is at the endpoint's origin, or at the same one over https.
    fn is_hub(&self, url: &Url) -> bool {
        let hub = &self.endpoint;
        (url.host(), url.port()) == (hub.host(), hub.port())
            && [hub.scheme(), "https"].contains(&url.scheme())
    }

    fn agent(&mut self, url: &Url, read_timeout: Duration) -> Result<&Agent, HubError> {
        let address = proxy::for_url(url);
        let proxy = address.as_deref().map(Proxy::new).transpose().map_err(|_| HubError::Proxy)?;
        Ok(self.agents.entry((address, read_timeout)).or_insert_with(|| {
            Agent::config_builder()
                .user_agent(concat!("strata-graph/", env!("CARGO_PKG_VERSION")))
                .tls_config(tls())
                .proxy(proxy)
                .max_redirects(0)
                .http_status_as_error(false)
                .timeout_resolve(Some(TIMEOUT))
                .timeout_connect(Some(TIMEOUT))
                .timeout_per_read(Some(read_timeout))
                .build()
                .new_agent()
        }))
    }
}

fn tls() -> TlsConfig {
    let builder = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    #[cfg(any(windows, target_os = "macos"))]
    let builder = builder.provider(ureq::tls::TlsProvider::NativeTls);
    #[cfg(not(any(windows, target_os = "macos")))]
    #[allow(deprecated, reason = "ring is a much smaller C build than aws-lc, the other choice")]
    let builder =
        builder.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    builder.build()
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns a commit or an etag without its quotes, if it is safe as the name of a file.
fn plain_name(value: Option<&str>) -> Option<String> {
    let name = value?.trim_start_matches("W/").trim_matches('"');
    let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    is_plain.then(|| name.to_owned())
}

/// Parses the start of a `Content-Range`, such as `bytes 6-9/10`.
fn first_byte(range: &str) -> Option<u64> {
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

/// Parses a `Retry-After`, which is a number of seconds or a date.
fn parse_wait(value: &str) -> Option<Duration> {
    value.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}
