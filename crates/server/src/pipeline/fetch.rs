//! Downloads the images that requests name by URL, without becoming a door into the server's own network.

use std::{
    error::Error,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use reqwest::{
    Client,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use tokio::sync::OnceCell;
use url::{Host, Url};

use crate::{
    ApiError,
    budget::{Budget, Share},
};

const MAX_REDIRECTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FetchError {
    #[error("expected a data: URL or an http(s) URL")]
    NotHttp,
    #[error("the URL leads to a private address, which this server is not configured to allow")]
    PrivateAddress,
    #[error("the URL redirects more than {MAX_REDIRECTS} times")]
    TooManyRedirects,
    #[error("the image is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the download took longer than the limit of {0:?}")]
    TooSlow(Duration),
    #[error("the download failed: {0}")]
    Failed(String),
    #[error(transparent)]
    NoRoom(#[from] ApiError),
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let mut cause: &dyn Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        match cause.downcast_ref() {
            Some(Self::PrivateAddress) => Self::PrivateAddress,
            Some(Self::TooManyRedirects) => Self::TooManyRedirects,
            _ => Self::Failed(cause.to_string()),
        }
    }
}

pub(crate) struct Fetcher {
    rule: AddressRule,
    max_bytes: usize,
    timeout: Duration,
    budget: Budget,
    /// Made on first use, because it reads the system's certificate store.
    client: OnceCell<Client>,
}

impl Fetcher {
    pub fn new(allow_private: bool, max_bytes: usize, timeout: Duration, budget: Budget) -> Self {
        let rule = AddressRule(if allow_private { |_| true } else { is_public });
        Self { rule, max_bytes, timeout, budget, client: OnceCell::new() }
    }

    pub async fn fetch(&self, url: &str) -> Result<(Vec<u8>, Share), FetchError> {
        let url = Url::parse(url).map_err(|_| FetchError::NotHttp)?;
        self.rule.check(&url)?;
        let client = self.client.get_or_try_init(|| self.build_client()).await?;
        let download = tokio::time::timeout(self.timeout, self.download(client, url));
        download.await.map_err(|_| FetchError::TooSlow(self.timeout))?
    }

    async fn download(&self, client: &Client, url: Url) -> Result<(Vec<u8>, Share), FetchError> {
        let mut response = client.get(url).send().await?.error_for_status()?;
        if response.content_length().is_some_and(|length| length > self.max_bytes as u64) {
            return Err(FetchError::TooLarge(self.max_bytes));
        }
        let mut bytes = Vec::new();
        let mut share = self.budget.empty_share();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > self.max_bytes {
                return Err(FetchError::TooLarge(self.max_bytes));
            }
            share.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, share))
    }

    async fn build_client(&self) -> Result<Client, FetchError> {
        // Fails only if a provider is already installed, which serves as well.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far sooner than aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let rule = self.rule;
        let redirects = redirect::Policy::custom(move |attempt| match rule.check(attempt.url()) {
            Err(error) => attempt.error(error),
            Ok(()) if attempt.previous().len() > MAX_REDIRECTS => attempt.error(FetchError::TooManyRedirects),
            Ok(()) => attempt.follow(),
        });
        // A proxy would resolve names itself, out of the rule's sight.
        let builder = Client::builder()
            .no_proxy()
            .dns_resolver(rule)
            .redirect(redirects)
            .referer(false)
            .user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")));
        let built = tokio::task::spawn_blocking(|| builder.build()).await;
        Ok(built.map_err(|error| FetchError::Failed(error.to_string()))??)
    }
}

/// Which addresses may be connected to. As the client's resolver it judges the very answers that get used, so a name
/// cannot resolve one way for the check and another for the connection.
#[derive(Clone, Copy)]
struct AddressRule(fn(IpAddr) -> bool);

impl AddressRule {
    /// Judges what never reaches the resolver: the scheme, and a host that is already an address.
    fn check(self, url: &Url) -> Result<(), FetchError> {
        let allowed = match (url.scheme(), url.host()) {
            ("http" | "https", Some(Host::Domain(_))) => true,
            ("http" | "https", Some(Host::Ipv4(ip))) => self.0(ip.into()),
            ("http" | "https", Some(Host::Ipv6(ip))) => self.0(ip.into()),
            _ => return Err(FetchError::NotHttp),
        };
        if allowed { Ok(()) } else { Err(FetchError::PrivateAddress) }
    }
}

impl Resolve for AddressRule {
    fn resolve(&self, name: Name) -> Resolving {
        let allows = self.0;
        Box::pin(async move {
            let answers = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> = answers.filter(|answer| allows(answer.ip())).collect();
            if allowed.is_empty() {
                return Err(FetchError::PrivateAddress.into());
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

/// Whether an address is on the public internet, by IANA's registries of special-purpose addresses.
fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => is_public_v4(ip),
        IpAddr::V6(ip) => is_public_v6(ip),
    }
}

fn is_public_v4(ip: Ipv4Addr) -> bool {
    // "This network", carrier-grade NAT, protocol assignments, benchmarking, then multicast and all above it.
    let reserved =
        matches!(ip.octets(), [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..] | [224..=255, ..]);
    !(reserved || ip.is_private() || ip.is_loopback() || ip.is_link_local() || ip.is_documentation())
}

fn is_public_v6(ip: Ipv6Addr) -> bool {
    match ip.segments() {
        // NAT64 and 6to4 carry an IPv4 address, which is where the packets end up.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_public_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        // Protocol assignments such as Teredo, and documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => false,
        [first, ..] => (0x2000..=0x3fff).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn only_public_hosts_pass_however_they_are_spelled() {
        let check = |host: &str| AddressRule(is_public).check(&Url::parse(&format!("http://{host}/a.png")).unwrap());
        let private = "127.0.0.1 127.1 2130706433 0x7f.0.0.1 0177.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 \
            192.168.1.1 169.254.0.7 100.64.0.1 100.127.255.255 198.18.0.1 192.0.0.8 192.0.2.1 224.0.0.1 \
            255.255.255.255 [::] [::1] [::ffff:10.0.0.1] [::10.0.0.1] [fe80::1] [fd00::1] [ff02::1] \
            [64:ff9b::10.0.0.1] [64:ff9b:1::1] [2002:a00:1::] [2001::1] [2001:db8::1] 9.9.9.9@127.0.0.1";
        for host in private.split_whitespace() {
            assert!(matches!(check(host), Err(FetchError::PrivateAddress)), "{host}");
        }
        let public = "9.9.9.9 172.15.255.255 172.32.0.1 100.63.255.255 100.128.0.1 223.255.255.255 [2620:fe::fe] \
            [::ffff:9.9.9.9] [64:ff9b::9.9.9.9] [2002:909:909::]";
        for host in public.split_whitespace() {
            assert!(check(host).is_ok(), "{host}");
        }
    }

    #[tokio::test]
    async fn a_redirect_is_judged_like_the_first_url() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            // This same socket, under a spelling that the rule below refuses.
            let reply = format!("HTTP/1.1 302 Found\r\nLocation: http://[::ffff:7f00:1]:{}/\r\n\r\n", address.port());
            socket.write_all(reply.as_bytes()).await.unwrap();
        });
        let fetcher = Fetcher {
            rule: AddressRule(|ip| ip.is_ipv4()),
            ..Fetcher::new(false, 100, Duration::MAX, Budget::new(100))
        };
        let result = fetcher.fetch(&format!("http://{address}/")).await;
        assert!(matches!(result, Err(FetchError::PrivateAddress)), "{result:?}");
    }
}
