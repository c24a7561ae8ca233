//! What the transfer engine is asked to move, and what it reports.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Seed;

/// One physical GPU buffer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BufferSpec {
    /// Its number in its process, never used again for another buffer.
    pub id: u64,
    /// Its size: a multiple of the device's granularity, and so of the chunk size.
    pub size: u64,
    /// The chunks that are predicted to have changed since the previous save, in order. `None`: no prediction.
    #[serde(rename = "forecast", default, skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Vec<Range<u32>>>,
}

impl BufferSpec {
    /// A buffer without a prediction.
    pub fn new(id: u64, size: u64) -> Self {
        Self { id, size, prediction: None }
    }
}

/// One process's buffers on one GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveSpec {
    /// The GPU's UUID.
    pub gpu: String,
    /// The seed of the process's fingerprint key.
    pub seed: Seed,
    /// The number of this save among the process's. Predictions hold only against the one before.
    pub generation: u64,
    /// How to decide what to copy.
    pub method: Method,
    /// Whether the process's library reads compressed chunks, which that of a version-1 store does not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub packed: bool,
    /// The buffers.
    #[serde(rename = "items")]
    pub buffers: Vec<BufferSpec>,
}

/// How a save decides what to copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Fingerprint everything. Predictions are only scored.
    #[default]
    Scan,
    /// Fingerprint the predicted chunks; the others are proved clean.
    #[serde(rename = "scan_forecast")]
    ScanPredicted,
    /// Copy the predicted chunks without fingerprinting them.
    #[serde(rename = "copy_forecast")]
    CopyPredicted,
    /// Copy everything, without fingerprints.
    CopyAll,
    /// Copy everything, and fingerprint it too.
    ScanAndCopyAll,
}

impl Method {
    /// Whether it may copy chunks without fingerprinting them.
    pub fn skips_scans(self) -> bool {
        matches!(self, Self::CopyPredicted | Self::CopyAll)
    }
}

/// The report of one save or load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Transfer {
    /// The size of all buffers.
    pub tracked_bytes: u64,
    /// The chunks that crossed the link, in their size on the GPU.
    pub moved_bytes: u64,
    /// The same in the size in which they crossed it, and are stored.
    pub link_bytes: u64,
    /// Chunks of zeros, which are neither moved nor stored.
    pub zero_bytes: u64,
    /// Chunks whose host copy was still right.
    pub unchanged_bytes: u64,
    /// Chunks that were not moved, since the keeper held equal ones.
    pub shared_bytes: u64,
    /// What was fingerprinted.
    pub scanned_bytes: u64,
    /// What a check after loading proved to be as it was.
    pub checked_bytes: u64,
    /// Chunks with an earlier host copy that were predicted to have changed.
    pub predicted_bytes: u64,
    /// Chunks with an earlier host copy that fingerprints found changed.
    pub changed_bytes: u64,
    /// Changed chunks that a prediction had left out.
    pub missed_bytes: u64,
    /// The size of the host copy afterwards.
    pub host_bytes: u64,
    /// From the start to the last byte's arrival.
    pub seconds: f64,
    /// Time spent waiting for fingerprints, most of it while earlier chunks move.
    pub scan_seconds: f64,
}

impl Transfer {
    /// The report of two transfers that ran side by side.
    pub fn beside(self, other: Self) -> Self {
        Self {
            tracked_bytes: self.tracked_bytes + other.tracked_bytes,
            moved_bytes: self.moved_bytes + other.moved_bytes,
            link_bytes: self.link_bytes + other.link_bytes,
            zero_bytes: self.zero_bytes + other.zero_bytes,
            unchanged_bytes: self.unchanged_bytes + other.unchanged_bytes,
            shared_bytes: self.shared_bytes + other.shared_bytes,
            scanned_bytes: self.scanned_bytes + other.scanned_bytes,
            checked_bytes: self.checked_bytes + other.checked_bytes,
            predicted_bytes: self.predicted_bytes + other.predicted_bytes,
            changed_bytes: self.changed_bytes + other.changed_bytes,
            missed_bytes: self.missed_bytes + other.missed_bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            seconds: self.seconds.max(other.seconds),
            scan_seconds: self.scan_seconds.max(other.scan_seconds),
        }
    }
}

/// A byte count that displays in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit =
            [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(bits, _)| self.0 >> bits > 0);
        f.pad(&match unit {
            Some((bits, name)) => format!("{:.1} {name}", self.0 as f64 / (1u64 << bits) as f64),
            None => format!("{} B", self.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_spec_has_the_names_of_version_1() {
        let items =
            json!([{ "id": 1, "size": 65536, "forecast": [{ "start": 0, "end": 1 }] }, { "id": 2, "size": 65536 }]);
        for method in ["scan", "scan_forecast", "copy_forecast", "copy_all", "scan_and_copy_all"] {
            let text = json!({ "gpu": "GPU-1", "seed": [0, 1, 2, 3, 4, 5, 6, 7], "generation": 3, "method": method, "items": items });
            assert_eq!(json!(serde_json::from_value::<SaveSpec>(text.clone()).unwrap()), text);
        }
    }
}
