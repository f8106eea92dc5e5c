//! One request to the hub: its token, and what a refusal means.

use std::{
    cell::RefCell,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use reqwest::{Client, Response, StatusCode, Url, header};
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;

use super::{
    environment,
    retry::{Interrupted, requested_wait},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Generous, because a mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

enum Token {
    Absent,
    Withheld,
    Sent(String),
    /// Expired or revoked. The hub refuses such a token even for a public model, so it is not sent again.
    Rejected,
}

impl Token {
    fn advice(&self) -> &'static str {
        match self {
            Self::Absent => "set HF_TOKEN or run `hf auth login`",
            Self::Withheld => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps any token from being sent",
            Self::Sent(_) => "check that the token in HF_TOKEN, or from `hf auth login`, may read it",
            Self::Rejected => "replace the token in HF_TOKEN, or from `hf auth login`, which the hub rejects",
        }
    }
}

/// Takes proxies from the usual variables and certificates from the system, and drops the token on a redirect to
/// another host.
pub struct Http {
    client: Client,
    runtime: Runtime,
    endpoint: Url,
    pub id: String,
    token: RefCell<Token>,
}

impl Http {
    pub fn new(id: &str) -> Result<Self> {
        let endpoint =
            Url::parse(&environment::endpoint()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.context("HF_ENDPOINT must be an http:// or https:// URL")?;
        // Fails only if a provider is already installed, which serves as well.
        #[allow(deprecated, reason = "the server's choice of provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(SILENCE_TIMEOUT);
        let client = client.build().map_err(interrupted)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let token = match environment::withholds_token() {
            true => Token::Withheld,
            false => environment::token().map_or(Token::Absent, Token::Sent),
        };
        Ok(Self { client, runtime, endpoint, id: id.into(), token: token.into() })
    }

    pub fn url<'a>(&'a self, before_id: &[&'a str], after_id: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(before_id).extend(self.id.split('/')).extend(after_id);
        }
        url
    }

    /// The reply, and the address of its next page.
    pub fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>)> {
        let response = self.get(url, None)?;
        let next = text_of(&response, "link").split(',').find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| url.join(link.split(['<', '>']).nth(1)?).ok());
        // A mirror may pass on the hub's own link. Only the cursor is taken, so the token stays with the endpoint.
        let next = next.map(|link| {
            let mut next = url.clone();
            next.set_query(link.query());
            next
        });
        let body = self.runtime.block_on(response.bytes()).map_err(interrupted)?;
        let reply = serde_json::from_slice(&body).context("the reply is not a hub's; check HF_ENDPOINT and any proxy");
        Ok((reply?, next))
    }

    pub fn get(&self, url: &Url, range: Option<&str>) -> Result<Response> {
        let mut request = self.client.get(url.clone());
        let mut has_token = false;
        if let Token::Sent(token) = &*self.token.borrow() {
            request = request.bearer_auth(token);
            has_token = true;
        }
        if let Some(range) = range {
            request = request.header(header::RANGE, range);
        }
        let response = self.runtime.block_on(async { request.send().await }).map_err(interrupted)?;
        // A valid token that may not read the model gets 403 or 404.
        if has_token && response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            tracing::warn!("the hub rejects the token in HF_TOKEN, or from `hf auth login`; going on without it");
            self.token.replace(Token::Rejected);
            return self.get(url, range);
        }
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(&response)) }
    }

    /// The next part of a body, if there is more.
    pub fn chunk(&self, response: &mut Response) -> Result<Option<impl AsRef<[u8]> + use<>>> {
        self.runtime.block_on(response.chunk()).map_err(interrupted)
    }

    fn refusal(&self, response: &Response) -> anyhow::Error {
        let status = response.status();
        let token = self.token.borrow();
        let advice = token.advice();
        let wait = requested_wait(text_of(response, "retry-after"), text_of(response, "ratelimit"), SystemTime::now());
        match (text_of(response, "x-error-code"), status.as_u16()) {
            ("GatedRepo", _) => anyhow!("it is gated: accept its terms at {}, and {advice}", self.page()),
            ("RevisionNotFound", _) => anyhow!("it has no such branch, tag or commit"),
            ("EntryNotFound", _) => anyhow!("the hub lists the file but does not have it"),
            (_, 401 | 403 | 404) => {
                anyhow!("there is no such folder, and the hub has no such model ({status}); if it is private, {advice}")
            }
            (_, 429) if !matches!(*token, Token::Sent(_)) => {
                anyhow!("it answered {status}; for a higher limit, {advice}").context(Interrupted { wait })
            }
            (_, 408 | 429 | 500..) => anyhow!("it answered {status}").context(Interrupted { wait }),
            _ => anyhow!("the hub answered {status}"),
        }
    }

    fn page(&self) -> String {
        format!("{}/{}", self.endpoint.origin().ascii_serialization(), self.id)
    }
}

fn text_of<'a>(response: &'a Response, header: &str) -> &'a str {
    response.headers().get(header).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Without the URL, which after a redirect holds a signature.
fn interrupted(error: reqwest::Error) -> anyhow::Error {
    anyhow!(error.without_url()).context(Interrupted::default())
}
