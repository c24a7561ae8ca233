//! What the variables say.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use gpunap_store::{Error, Result};
use object_store::aws::{AmazonS3Builder, S3ConditionalPut};
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};

use crate::errors::{at, failed};
use crate::lookup::Resolver;
use crate::seal::Key;
use crate::{Listener, Location, News};

const SHORTEST_KEY: usize = 32;
/// The longest that one request may take, however alive the server is.
pub const LONGEST_REQUEST: Duration = Duration::from_secs(600);

/// How to reach a store. It has credentials, and so cannot be printed.
#[derive(Clone)]
pub struct Settings {
    pub(crate) url: String,
    pub(crate) prefix: String,
    /// Empty for AWS.
    pub(crate) endpoint: String,
    pub(crate) client: AmazonS3Builder,
    pub(crate) key: Key,
    pub(crate) secrets: Vec<String>,
    /// The folder of all local copies.
    pub(crate) cache: PathBuf,
    /// How long the server, or a writer, may be silent.
    pub(crate) timeout: Duration,
    pub(crate) connections: usize,
    pub(crate) listener: Listener,
    pub(crate) is_cancelled: Arc<AtomicBool>,
}

type Variables = BTreeMap<String, String>;

impl Settings {
    /// Reads the `AWS_` and `GPUNAP_S3_` ones among `variables`. It does not reach for the network.
    pub fn new(
        location: &Location,
        variables: impl IntoIterator<Item = (String, String)>,
        listener: Listener,
    ) -> Result<Self> {
        let variables: Variables = variables.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        let key = variables.get("GPUNAP_S3_KEY").map(|key| key.trim()).filter(|key| key.len() >= SHORTEST_KEY);
        let key = key.ok_or_else(|| {
            Error::Untrusted(format!(
                "{location} needs GPUNAP_S3_KEY, a secret of {SHORTEST_KEY} characters or more that keeps others from \
                 reading or forging its snapshots; for a new store make one with `openssl rand -hex 32`, and keep it"
            ))
        })?;
        let number = |name: &str, default: u64, most: u64| match variables.get(name).map(|text| text.parse()) {
            None => Ok(default),
            Some(Ok(number)) if (1..=most).contains(&number) => Ok(number),
            Some(_) => Err(failed(format_args!("{name} must be a whole number from 1 to {most}"))),
        };
        let timeout = Duration::from_secs(number("GPUNAP_S3_TIMEOUT", 30, LONGEST_REQUEST.as_secs())?);
        let endpoint = endpoint(&variables)?;
        check_credentials(&variables)?;
        let is_secret = |name: &str| ["KEY", "KEY_ID", "TOKEN", "BASE64"].iter().any(|end| name.ends_with(end));
        let secrets = variables.iter().filter(|(name, _)| name.starts_with("AWS_") && is_secret(name));
        Ok(Self {
            url: location.to_string(),
            prefix: location.prefix.clone(),
            client: client(&variables, &endpoint, timeout)?.with_bucket_name(&location.bucket),
            endpoint,
            key: Key::new(key),
            secrets: secrets.map(|(_, value)| value.clone()).collect(),
            cache: cache(&variables)?,
            timeout,
            connections: number("GPUNAP_S3_CONNECTIONS", 16, 256)? as usize,
            listener,
            is_cancelled: Arc::default(),
        })
    }

    /// Has downloads fail at once while this flag is set.
    pub fn cancelled_by(self, is_cancelled: Arc<AtomicBool>) -> Self {
        Self { is_cancelled, ..self }
    }

    pub(crate) fn note(&self, text: String) {
        (self.listener)(News::Note(text));
    }
}

fn endpoint(variables: &Variables) -> Result<String> {
    let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
    let Some((name, text)) = names.iter().find_map(|&name| variables.get_key_value(name)) else {
        return Ok(String::new());
    };
    let is_plain = |url: &reqwest::Url| {
        let has_more = !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some();
        ["http", "https"].contains(&url.scheme()) && !has_more
    };
    let url = text.parse().ok().filter(is_plain);
    let url =
        url.ok_or_else(|| failed(format_args!("{name} must be like https://HOST:PORT, with no password in it")))?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Fails where the client would take the machine's role although the user has meant something else.
fn check_credentials(variables: &Variables) -> Result<()> {
    let has = |name: &str| variables.keys().any(|it| it.starts_with(name));
    // They go into headers, and the client panics at what cannot.
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"] {
        if variables.get(name).is_some_and(|value| !value.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(failed(format_args!(
                "{name} has a space, a line end or another character that it cannot have"
            )));
        }
    }
    let sources =
        ["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE"];
    if sources.into_iter().any(has) {
        Ok(())
    } else if has("AWS_PROFILE") {
        Err(failed("AWS_PROFILE is not read; first run: eval \"$(aws configure export-credentials --format env)\""))
    } else if variables.get("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        Err(failed("there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))
    } else {
        Ok(())
    }
}

fn client(variables: &Variables, endpoint: &str, timeout: Duration) -> Result<AmazonS3Builder> {
    let is_plain = endpoint.starts_with("http:");
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain)
        .with_no_system_certificates(is_plain && variables.contains_key("AWS_ACCESS_KEY_ID"))
        .with_timeout(LONGEST_REQUEST)
        .with_dns_resolver(Arc::new(Resolver));
    if let Some(path) = variables.get("AWS_CA_BUNDLE").filter(|_| !is_plain) {
        let bundle = std::fs::read(path).map_err(at("read AWS_CA_BUNDLE", Path::new(path)))?;
        let certificates = Certificate::from_pem_bundle(&bundle).ok().filter(|all| !all.is_empty());
        let certificates =
            certificates.ok_or_else(|| failed(format_args!("AWS_CA_BUNDLE {path} has no certificate")))?;
        options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    let mut client = AmazonS3Builder::new().with_client_options(options);
    for (name, value) in variables.iter().filter(|(name, _)| name.starts_with("AWS_")) {
        let name = name.replace("EC2_METADATA_SERVICE_ENDPOINT", "METADATA_ENDPOINT").to_ascii_lowercase();
        if let Ok(key) = name.parse() {
            client = client.with_config(key, value);
        }
    }
    if !endpoint.is_empty() {
        client = client.with_config(object_store::aws::AmazonS3ConfigKey::S3Endpoint, endpoint);
    }
    // The retries end a little before the timeout does, since their error says more.
    let backoff = BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: timeout / 10, base: 2. };
    let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: timeout * 3 / 4 };
    Ok(client.with_retry(retry).with_conditional_put(S3ConditionalPut::ETagMatch))
}

fn cache(variables: &Variables) -> Result<PathBuf> {
    let Some(chosen) = variables.get("GPUNAP_S3_CACHE").map(Path::new) else {
        return Ok(format!("/var/tmp/gpunap-{}/s3", rustix::process::geteuid().as_raw()).into());
    };
    // No shell expands a tilde in quotes or in a unit file.
    let below_home =
        chosen.strip_prefix("~").ok().zip(variables.get("HOME")).map(|(rest, home)| Path::new(home).join(rest));
    std::path::absolute(below_home.as_deref().unwrap_or(chosen)).map_err(at("find", chosen))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(changes: &[(&str, &str)]) -> Option<String> {
        let usual = [("GPUNAP_S3_KEY", "0123456789abcdef0123456789abcdef"), ("AWS_ACCESS_KEY_ID", "id")];
        let variables = usual.iter().chain(changes).map(|&(name, value)| (name.into(), value.into()));
        let mut last = Variables::new();
        last.extend(variables);
        let location = Location::parse("s3://b/p".as_ref()).unwrap();
        Settings::new(&location, last, Arc::new(drop)).err().map(|error| error.to_string())
    }

    #[test]
    fn a_bad_variable_is_named_without_its_value() {
        assert_eq!(refusal(&[]), None);
        for (name, value) in [
            ("GPUNAP_S3_KEY", ""),
            ("GPUNAP_S3_KEY", "hunter2"),
            ("GPUNAP_S3_TIMEOUT", "0"),
            ("GPUNAP_S3_CONNECTIONS", "hunter2"),
            ("AWS_ENDPOINT_URL", "http://me:hunter2@localhost"),
            ("AWS_ENDPOINT_URL_S3", "hunter2:9000"),
            ("AWS_SESSION_TOKEN", "hunter2\n"),
            ("AWS_CA_BUNDLE", "/dev/null"),
        ] {
            let line = refusal(&[(name, value)]).unwrap();
            assert!(line.contains(name) && !line.contains("hunter2"), "{line}");
        }
    }

    #[test]
    fn the_machine_s_role_does_not_stand_in_for_what_was_meant() {
        assert!(refusal(&[("AWS_ACCESS_KEY_ID", ""), ("AWS_PROFILE", "work")]).unwrap().contains("export-credentials"));
        let disabled = refusal(&[("AWS_ACCESS_KEY_ID", ""), ("AWS_EC2_METADATA_DISABLED", "True")]);
        assert!(disabled.unwrap().contains("no credentials"));
    }
}
