//! Errors as lines for the user, with no credential in them.

use std::fmt::Display;
use std::io;
use std::path::Path;

use gpunap_store::{Damage, Error};

pub fn failed(message: impl Display) -> Error {
    Error::Remote(message.to_string())
}

/// Names the local file in an error.
pub fn at<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl Fn(E) -> Error {
    move |cause| match cause.into() {
        cause if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            Error::Full { path: path.into(), cause }
        }
        cause => Error::Io { action, path: path.into(), cause },
    }
}

pub fn damage(url: String, snapshot: Option<u64>, problem: impl Into<String>) -> Damage {
    Damage { snapshot, file: url, offset: None, buffer: None, chunk: None, problem: problem.into() }
}

/// The cause of a client's error. Servers echo requests, and requests hold credentials, so of a server's answer only the
/// code and the message are kept, and of a URL only the path.
pub fn explain(error: &(dyn std::error::Error + 'static), secrets: &[String]) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let mut text = root.to_string();
    let element = |name| Some(text.split_once(&format!("<{name}>"))?.1.split('<').next()?.to_owned());
    text = match (element("Code"), element("Message")) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        (Some(code), None) => code,
        // What follows the status is some other kind of body.
        _ => text
            .splitn(3, ": ")
            .take(if text.starts_with("Server returned") { 2 } else { 3 })
            .collect::<Vec<_>>()
            .join(": "),
    };
    for secret in secrets {
        text = text.replace(secret, "***");
    }
    let words = text.split_whitespace().map(|word| word.split('?').next().unwrap_or_default());
    words.collect::<Vec<_>>().join(" ").chars().filter(|it| !it.is_control()).take(300).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_echo_of_a_request_gets_through() {
        let explain = |text: &str| explain(&io::Error::other(text), &["AKIA1".into()]);
        let status = "Server returned non-2xx status code: 403 Forbidden";
        let xml = "<Error><Code>Bad</Code><Message>no key\nAKIA1</Message><Request>token:abc</Request></Error>";
        assert_eq!(explain(&format!("{status}: {xml}")), "Bad: no key ***");
        assert_eq!(explain(&format!("{status}: x-amz-security-token: abc")), status);
        assert_eq!(
            explain("no answer from https://sts/?WebIdentityToken=abc today"),
            "no answer from https://sts/ today"
        );
    }
}
