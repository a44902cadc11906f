//! From an image's URL to its file. One parser reads every URL, and the addresses that were
//! checked are the ones connected to.

mod hosts;

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Url};
use rustls::Error::InvalidCertificate;

use self::hosts::Hosts;
use crate::{Error, ErrorKind};

const FLAG: &str = "--allowed-media-domains";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Each reads on from "an image that". None quotes a URL, which may hold a key.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("is not a URL; send one such as data:image/png;base64,iVBOR...")]
    NotUrl,
    #[error("is not valid base64; send a URL such as data:image/png;base64,iVBOR...")]
    NotBase64,
    #[error("is not a `data:` URL, and this server fetches none until it is given {FLAG}")]
    Off,
    #[error("is not on an http(s) host that {FLAG} lists")]
    Unlisted,
    #[error("redirects to a host that {FLAG} does not list")]
    Redirected,
    #[error("redirects more than {MAX_REDIRECTS} times")]
    Loop,
    #[error("is on a host with no public address, and {FLAG} does not list the one it has")]
    Private,
    #[error("takes the request's images past --max-image-bytes")]
    TooLarge,
    #[error("could not be fetched, as its host answered with status {0}")]
    Status(u16),
    #[error("could not be fetched within {} seconds", TIMEOUT.as_secs())]
    Slow,
    #[error(
        "could not be fetched, as its host's certificate is not valid or not trusted; the server \
         takes a private authority from SSL_CERT_FILE"
    )]
    Certificate,
    #[error("could not be fetched, as the connection to its host failed")]
    Unreachable,
}

pub(crate) fn is_data(url: &str) -> bool {
    (url.get(..5)).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

/// The media type is not read: the file's own first bytes tell its format.
pub(crate) fn decode_data(url: &str) -> Result<Vec<u8>, Fault> {
    let (_, data) = url.split_once(',').ok_or(Fault::NotBase64)?;
    // `base64` breaks its lines, and some clients use the URL-safe alphabet.
    let tidied = |_| {
        let bytes = data.bytes().filter(|byte| !byte.is_ascii_whitespace());
        let standard = |byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
        BASE64.decode(bytes.map(standard).collect::<Vec<_>>())
    };
    (BASE64.decode(data).or_else(tidied)).map_err(|_| Fault::NotBase64)
}

/// Empty unless the operator has listed hosts.
pub(crate) struct Fetcher(Option<(Client, Arc<Hosts>)>);

impl Fetcher {
    pub(crate) fn new(list: Option<&str>) -> Result<Self, Error> {
        let Some(list) = list.filter(|list| !list.trim().is_empty()) else {
            return Ok(Self(None));
        };
        let invalid = |message| Error::new(ErrorKind::Invalid, message);
        let hosts = Arc::new(Hosts::parse(list).map_err(|entry| {
            let forms = "example.com, *.example.com, *, 10.1.2.3 or 10.0.0.0/8";
            invalid(format!(
                "{FLAG} has {entry:?}. Give entries such as {forms}."
            ))
        })?);
        let listed = hosts.clone();
        let redirect = move |attempt: Attempt<'_>| match listed.allows(attempt.url()) {
            false => attempt.error(Fault::Redirected),
            true if attempt.previous().len() > MAX_REDIRECTS => attempt.error(Fault::Loop),
            true => attempt.follow(),
        };
        crate::tls::install_provider();
        // A proxy would resolve the name itself, unchecked.
        let client = (Client::builder().no_proxy().referer(false))
            .dns_resolver(Resolver(hosts.clone()))
            .redirect(Policy::custom(redirect))
            .timeout(TIMEOUT)
            .user_agent(concat!("tgi-trtllm/", env!("CARGO_PKG_VERSION")))
            .build();
        let client = client.map_err(|cause| {
            invalid(format!(
                "{FLAG} needs the system's CA certificates: {cause:?}"
            ))
        })?;
        Ok(Self(Some((client, hosts))))
    }

    /// `spend` is told of each piece's size as it arrives, and may end the download.
    pub(crate) async fn fetch(
        &self,
        url: &str,
        spend: impl Fn(usize) -> Result<(), Fault>,
    ) -> Result<Vec<u8>, Fault> {
        let url = Url::parse(url).map_err(|_| Fault::NotUrl)?;
        let (client, hosts) = self.0.as_ref().ok_or(Fault::Off)?;
        if !hosts.allows(&url) {
            return Err(Fault::Unlisted);
        }
        let mut response = client.get(url).send().await?;
        if !response.status().is_success() {
            return Err(Fault::Status(response.status().as_u16()));
        }
        let mut file = Vec::new();
        while let Some(piece) = response.chunk().await? {
            spend(piece.len())?;
            file.extend_from_slice(&piece);
        }
        Ok(file)
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        match causes
            .clone()
            .find_map(<dyn StdError>::downcast_ref::<Self>)
        {
            Some(ours) => ours.clone(),
            None if error.is_timeout() => Self::Slow,
            None if causes.any(is_about_certificate) => Self::Certificate,
            None => Self::Unreachable,
        }
    }
}

/// An I/O error's `source` skips the error that it wraps.
fn is_about_certificate(error: &(dyn StdError + 'static)) -> bool {
    match error.downcast_ref().and_then(std::io::Error::get_ref) {
        Some(inner) => is_about_certificate(inner),
        None => matches!(error.downcast_ref(), Some(InvalidCertificate(_))),
    }
}

struct Resolver(Arc<Hosts>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let hosts = self.0.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<_> = (found.filter(|each| hosts.allows_address(each.ip()))).collect();
            match allowed.is_empty() {
                true => Err(Fault::Private.into()),
                false => Ok(Box::new(allowed.into_iter()) as Addrs),
            }
        })
    }
}
