//! What a process predicts about its dirty memory.
//!
//! A tier is `proved`, `guessed` or `unknown`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Method;

/// The environment variable that holds a process's [`Mode`].
pub const VARIABLE: &str = "GPUNAP_DIRTY";

/// How a process finds its dirty chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// [`Self::Verified`] where that can spare a scan, and [`Self::Scan`] where it cannot.
    #[default]
    Auto,
    /// Fingerprints decide, and only what is proved clean goes unscanned.
    Verified,
    /// Predictions decide if every write was proved, and fingerprints otherwise.
    Shadow,
    /// Fingerprints alone. No call is tracked.
    Scan,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named =
            [Self::Auto, Self::Verified, Self::Shadow, Self::Scan].into_iter().find(|mode| mode.to_string() == text);
        named.ok_or_else(|| "the modes are verified, shadow and scan, and auto to have gpunap choose".into())
    }
}

/// The prediction for the time since the last checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// The mode that holds now, which is never [`Mode::Auto`].
    pub mode: Mode,
    /// Whether the process has chosen it itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto: bool,
    /// Why it has chosen not to track its launches, if it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stood_down: Option<String>,
    /// The worst tier of any write. `None` without tracking.
    pub tier: Option<String>,
    /// The size of the chunks that may have changed. `None` without tracking.
    pub predicted_bytes: Option<u64>,
    /// Changed chunks that predictions had left out, over all suspends.
    pub missed_bytes: u64,
}

/// Which mode holds and why, in words that follow the name of a process.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.stood_down, self.mode) {
            (Some(reason), _) => write!(f, "has stood its launch tracking down, which cannot spare a scan: {reason}"),
            (None, Mode::Scan) => f.write_str("runs with --dirty=scan, so its launches are not tracked"),
            (None, _) if self.auto => f.write_str("tracks its launches, since that can spare it scans"),
            (None, mode) => write!(f, "tracks its launches, as --dirty={mode} asks"),
        }
    }
}

/// What kind of thing has written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// A kernel, launched by itself or in a graph.
    Kernel,
    /// Copies of any shape.
    Copy,
    /// Fills and stream writes.
    Fill,
    /// Graph replays. Their nodes are counted under the other sources as well.
    Graph,
    /// Calls and nodes that gpunap does not follow.
    #[default]
    #[serde(other)]
    Other,
}

/// Launches or calls by tier.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// All of them.
    pub launches: u64,
    /// Those whose ranges are known.
    pub proved: u64,
    /// Those that are taken to write the buffers that their arguments point into.
    pub guessed: u64,
    /// Those that may write anything.
    pub unknown: u64,
    /// The size of the tracked chunks that each proved or guessed one may write, summed.
    pub predicted_bytes: u64,
}

impl Counts {
    /// The sum of two.
    pub fn plus(self, other: Self) -> Self {
        Self {
            launches: self.launches + other.launches,
            proved: self.proved + other.proved,
            guessed: self.guessed + other.guessed,
            unknown: self.unknown + other.unknown,
            predicted_bytes: self.predicted_bytes.saturating_add(other.predicted_bytes),
        }
    }
}

/// The kernels of one name, or all writes of another kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Writer {
    /// Its kind.
    pub source: Source,
    /// Its name.
    pub name: String,
    /// The worst tier that it has had, not counting launches that came before its analysis.
    pub tier: String,
    /// Why.
    pub reason: String,
    /// All that was tracked.
    #[serde(flatten)]
    pub total: Counts,
    /// Since the last checkpoint.
    pub since_checkpoint: Counts,
}

/// How a prediction turned out. The byte counts are those of [`crate::Transfer`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// The worst tier of any write since the checkpoint before.
    pub tier: String,
    /// The kernel launches in that time.
    pub kernels: Counts,
    /// How the save decided what to copy.
    pub method: Method,
    /// The size of all buffers.
    pub tracked_bytes: u64,
    /// What was predicted to have changed.
    pub predicted_bytes: u64,
    /// What fingerprints found changed.
    pub changed_bytes: u64,
    /// The part of that which was not predicted.
    pub missed_bytes: u64,
    /// What was fingerprinted.
    pub scanned_bytes: u64,
}

/// The answer to [`crate::job::Request::Explain`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// The prediction now.
    pub dirty: Summary,
    /// Why no scan is skipped even if every write is proved.
    pub always_scans: Option<String>,
    /// For how long tracking, which had stood down, was turned on for this answer.
    pub sampled_seconds: Option<f64>,
    /// All kernel launches that were tracked.
    pub kernels: Counts,
    /// The last suspend.
    pub last_checkpoint: Option<Checkpoint>,
    /// Those that dirty most come first.
    pub writers: Vec<Writer>,
}
