//! `s3://bucket/prefix`.

use std::fmt;
use std::path::Path;

/// Where a store is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub(crate) bucket: String,
    /// Without a slash at either end. It may be empty.
    pub(crate) prefix: String,
}

impl Location {
    /// Whether a path is meant as such a URL. One slash will do, since Python's `Path` leaves no more.
    pub fn is_meant(path: &Path) -> bool {
        path.as_os_str().as_encoded_bytes().get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b"s3:/"))
    }

    /// Reads a path that [is meant](Self::is_meant) as a URL. The error does not repeat it, for it may hold a password.
    pub fn parse(path: &Path) -> Result<Self, String> {
        let text = path.to_str().filter(|_| Self::is_meant(path)).ok_or("write s3://BUCKET/PREFIX, in UTF-8")?;
        let mut parts = text[4..].split('/').filter(|part| !part.is_empty());
        let bucket = parts.next().ok_or("the URL names no bucket; write s3://BUCKET/PREFIX")?;
        if bucket.starts_with('.') || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            return Err("a bucket's name has only letters, digits, dots and hyphens; the server goes in \
                        AWS_ENDPOINT_URL, and credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                .into());
        }
        let parts: Vec<_> = parts.collect();
        if parts.iter().any(|part| [".", ".."].contains(part) || part.chars().any(char::is_control)) {
            return Err("a prefix has no part . or .., and no control character".into());
        }
        Ok(Self { bucket: bucket.into(), prefix: parts.join("/") })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}{}{}", self.bucket, if self.prefix.is_empty() { "" } else { "/" }, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        Location::parse(text.as_ref()).map(|location| location.to_string())
    }

    #[test]
    fn every_spelling_is_the_same_store() {
        for text in ["s3://b/jobs/é 1", "S3://b/jobs/é 1/", "s3:/b//jobs/é 1"] {
            assert_eq!(read(text).unwrap(), "s3://b/jobs/é 1");
        }
        assert_eq!(read("s3://b/").unwrap(), "s3://b");
    }

    #[test]
    fn a_bad_url_is_refused_and_not_repeated() {
        for text in ["s3://", "s3://id:secret@b/x", "s3://host:9000/secret", "s3://../secret", "s3://b/../secret"] {
            assert!(!read(text).unwrap_err().contains("secret"), "{text}");
        }
    }
}
