//! The version of the protocol.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Channel, Kind, Result};

/// What a job's library or a keeper understands. It is a field of their status, since the first release's library
/// hangs up on a request that it does not know. That library has no such field, and ignores those that it does not know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    /// The version that it speaks.
    pub protocol: u32,
    /// The oldest version that it can talk to.
    pub oldest: u32,
    /// Its gpunap's version.
    pub build: String,
    /// The requests and options that it knows beyond those of version 1.
    pub features: BTreeSet<Feature>,
}

/// Something that a library of protocol version 1 lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    /// [`crate::job::SuspendOptions::keep_context`] and [`crate::job::Request::Sink`].
    KeepContext,
    /// [`crate::job::Request::Diagnose`] and [`crate::job::Request::Log`].
    Diagnostics,
    /// [`crate::job::Request::Lease`].
    Lease,
    /// [`crate::job::Request::Spill`], and snapshots while it is suspended.
    Tiers,
    /// One of a later gpunap's.
    #[serde(other)]
    Unknown,
}

impl Default for Hello {
    fn default() -> Self {
        Self { protocol: 1, oldest: 1, build: "0.1.0".into(), features: BTreeSet::new() }
    }
}

impl Hello {
    /// This build's.
    pub fn own() -> Self {
        let features = [Feature::KeepContext, Feature::Diagnostics, Feature::Lease, Feature::Tiers].into();
        Self { protocol: 2, oldest: 1, build: env!("CARGO_PKG_VERSION").into(), features }
    }

    /// Fails unless this build can talk to the other side.
    pub fn check(&self) -> Result<()> {
        self.check_for(&Self::own())
    }

    fn check_for(&self, own: &Self) -> Result<()> {
        if own.oldest <= self.protocol && self.oldest <= own.protocol {
            return Ok(());
        }
        Err(Kind::Unsupported.because(format_args!(
            "it runs with gpunap {}, which speaks protocol versions {} to {}, and this gpunap speaks {} to {}; \
             use the gpunap that started it",
            self.build, self.oldest, self.protocol, own.oldest, own.protocol
        )))
    }

    /// Asks for a status. Its version is checked first, because a mismatch may make the rest unreadable.
    pub fn ask<T: DeserializeOwned>(channel: &Channel, request: &impl Serialize) -> Result<T> {
        let unreadable = |error| Kind::Failed.because(format_args!("its status cannot be read: {error}"));
        let status: serde_json::Value = channel.ask(request)?;
        status.get("hello").map_or(Ok(Self::default()), Self::deserialize).map_err(unreadable)?.check()?;
        T::deserialize(status).map_err(unreadable)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use serde_json::json;

    use super::*;
    use crate::job::{Request, Status};

    fn speaking(oldest: u32, protocol: u32) -> Hello {
        Hello { protocol, oldest, ..Hello::default() }
    }

    #[test]
    fn two_sides_talk_if_their_versions_overlap() {
        let own = speaking(3, 5);
        for (other, talks) in [((1, 2), false), ((1, 3), true), ((4, 4), true), ((5, 9), true), ((6, 9), false)] {
            assert_eq!(speaking(other.0, other.1).check_for(&own).is_ok(), talks, "{other:?}");
        }
    }

    #[test]
    fn a_later_status_is_refused_by_its_version_and_not_as_malformed() {
        let (near, far) = UnixStream::pair().map(|(near, far)| (Channel::from(near), Channel::from(far))).unwrap();
        let hello = json!({ "protocol": 9, "oldest": 7, "build": "3.0.0", "features": ["warp_drive"] });
        far.send(&json!({ "Ok": { "hello": hello, "state": { "new": "form" } } })).unwrap();
        let failure = Hello::ask::<Status>(&near, &Request::Status).unwrap_err();
        assert_eq!(failure.kind, Kind::Unsupported);
        assert!(failure.message.contains("gpunap 3.0.0, which speaks protocol versions 7 to 9"), "{failure}");
    }
}
