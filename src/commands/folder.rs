//! Folders and stores on the command line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command};
use gpunap_s3::Location;

/// Reads a folder's path. A `~` that the shell has left is the home folder, and a URL is refused.
pub fn parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| local(&path, std::env::home_dir()))
}

/// Reads a store: a folder, or an `s3://` URL.
pub fn store() -> impl TypedValueParser<Value = PathBuf> {
    Store { only_url: false }
}

/// Reads an `s3://` URL.
pub fn url() -> impl TypedValueParser<Value = PathBuf> {
    Store { only_url: true }
}

#[derive(Clone)]
struct Store {
    only_url: bool,
}

impl TypedValueParser for Store {
    type Value = PathBuf;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<PathBuf, clap::Error> {
        if !self.only_url && !Location::is_meant(value.as_ref()) {
            return parser().parse_ref(command, arg, value);
        }
        // The usual error would repeat the URL, which may have a password.
        let refuse = |reason| command.clone().error(ErrorKind::ValueValidation, reason);
        Location::parse(value.as_ref()).map(|url| url.to_string().into()).map_err(refuse)
    }
}

fn local(path: &Path, home: Option<PathBuf>) -> Result<PathBuf, String> {
    let mut components = path.components();
    let Some(Component::Normal(first)) = components.next() else { return Ok(path.into()) };
    let refuse = |reason| Err(format!("{reason}; for a folder of that very name, write ./{}", path.display()));
    let is_scheme = |name: &[u8]| {
        name.first().is_some_and(u8::is_ascii_alphabetic)
            && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
    };
    match (first.as_bytes(), home.filter(|home| home.is_absolute())) {
        (b"~", Some(home)) => Ok(home.components().chain(components).collect()),
        ([b'~', ..], _) => refuse("the shell has not replaced the ~, so give the full path"),
        ([scheme @ .., b':'], _) if is_scheme(scheme) => {
            refuse("that is a URL, and this must be a mounted folder or, for a store, s3://BUCKET/PREFIX")
        }
        _ => Ok(path.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<PathBuf, String> {
        local(text.as_ref(), Some("/home/me".into()))
    }

    #[test]
    fn a_tilde_is_the_home_folder_or_is_refused() {
        assert_eq!((read("~"), read("~/a/b")), (Ok("/home/me".into()), Ok("/home/me/a/b".into())));
        assert!(read("~you/a").unwrap_err().contains("full path"));
        assert!(local("~/a".as_ref(), None).is_err() && local("~/a".as_ref(), Some("~".into())).is_err());
    }

    #[test]
    fn a_url_is_refused() {
        for url in ["s3://bucket/x", "s3:/bucket/x", "S3://", "gs://b", "git+ssh://host/x", "file:///tmp/x"] {
            assert!(read(url).unwrap_err().contains("URL"), "{url}");
        }
    }

    #[test]
    fn other_paths_stay_as_they_are() {
        for path in ["ckpt", "./~", "./s3://bucket", "/data/~/s3:/x", "a~", "run-12:30/x", "12:/x", "../~"] {
            assert_eq!(read(path), Ok(path.into()));
        }
    }
}
