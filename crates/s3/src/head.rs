//! The one object that says what a store holds and who may change that. It changes only by conditional writes.

use gpunap_store::{Damage, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bucket::{Bucket, Condition, LARGEST, Status};
use crate::errors::{damage, failed};
use crate::seal::new_name;

const HEAD: &str = "gpunap-head";
/// The head as of the last commit, in case the head is damaged.
const SPARE: &str = "gpunap-head.spare";
const VERSION: u32 = 1;
/// Only a writer's own processes compete for the head, so this many lost races mean a fault of the server.
const ATTEMPTS: u64 = 50;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Head {
    version: u32,
    /// Tells the store from an earlier one of the same URL.
    pub store: String,
    /// Oldest first.
    pub snapshots: Vec<Entry>,
    pub record: Option<Value>,
    pub lease: Option<Lease>,
    /// Names the one upload that may commit.
    pub turn: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub stamp: u64,
    /// The name of its index.
    pub index: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    pub holder: String,
    pub host: String,
    /// It ends when the head has not been written for this long.
    pub seconds: u64,
}

/// A head as it was read.
pub struct Found {
    pub head: Head,
    /// Absent if the object is.
    pub status: Option<Status>,
    /// The head is damaged, and this is its spare.
    pub is_spare: bool,
}

/// Counts the writes of the head that were refused.
#[derive(Default)]
pub struct Races(u64);

impl Races {
    /// Writes the head back, unless somebody else has written it since.
    pub fn write(&mut self, bucket: &Bucket, found: &Found) -> Result<bool> {
        if found.write(bucket)? {
            return Ok(true);
        }
        self.0 += 1;
        if self.0 == ATTEMPTS {
            return Err(refused(bucket, HEAD));
        }
        std::thread::sleep(std::time::Duration::from_millis(self.0));
        Ok(false)
    }
}

impl Found {
    fn write(&self, bucket: &Bucket) -> Result<bool> {
        let condition = self.status.as_ref().map_or(Condition::Absent, Condition::Unchanged);
        bucket.put(HEAD, bucket.seal_json(HEAD, &self.head)?, condition)
    }

    pub fn damage(&self, bucket: &Bucket) -> Option<Damage> {
        self.is_spare.then(|| damage(bucket.url(HEAD), None, "it is missing or changed; its spare stands in"))
    }
}

impl Head {
    /// The head, if there is a store.
    pub fn find(bucket: &Bucket) -> Result<Option<Found>> {
        let (status, head) = Self::load(bucket, HEAD)?;
        if let Some(head) = head {
            return Ok(Some(Found { head, status, is_spare: false }));
        }
        match Self::load(bucket, SPARE)? {
            (_, Some(head)) => Ok(Some(Found { head, status, is_spare: true })),
            (None, _) if status.is_none() => Ok(None),
            _ => Err(Error::Untrusted(format!(
                "{} was not written with this GPUNAP_S3_KEY, or has been changed without it",
                bucket.settings.url
            ))),
        }
    }

    pub fn read(bucket: &Bucket) -> Result<Found> {
        Self::find(bucket)?.ok_or_else(|| not_a_store(bucket, "it has no object named gpunap-head"))
    }

    fn load(bucket: &Bucket, name: &str) -> Result<(Option<Status>, Option<Self>)> {
        let mut buffer = Vec::new();
        let status = bucket.get(name, LARGEST, &mut buffer)?;
        let Some(text) = bucket.settings.key.open(name, &mut buffer) else { return Ok((status, None)) };
        let value: Value = serde_json::from_slice(text).map_err(failed)?;
        if value["version"] != VERSION {
            return Err(Error::Untrusted(format!("{} has a newer format; use a newer gpunap", bucket.settings.url)));
        }
        Ok((status, Some(serde_json::from_value(value).map_err(failed)?)))
    }

    /// Makes an empty prefix a store.
    pub fn create(bucket: &Bucket) -> Result<()> {
        // Some tools show a folder by an object of the folder's own name.
        let is_empty = bucket.list_first("", 2)?.keys().all(String::is_empty);
        if is_empty {
            let head = Self { version: VERSION, store: new_name()?, ..Self::default() };
            Found { head, status: None, is_spare: false }.write(bucket)?;
        } else if Self::find(bucket)?.is_none() {
            return Err(not_a_store(bucket, "there are other objects below it; name a new prefix"));
        }
        Ok(())
    }

    /// Changes the head in one atomic step, if `change` says that there is a change. That may be given its own result.
    pub fn update(bucket: &Bucket, change: impl Fn(&mut Self) -> Result<bool>) -> Result<Self> {
        let mut races = Races::default();
        loop {
            let mut found = Self::read(bucket)?;
            if !change(&mut found.head)? || races.write(bucket, &found)? {
                return Ok(found.head);
            }
        }
    }

    /// Brings the spare up to date. It is read before the head and written only if unchanged, so it never goes back.
    pub fn renew_spare(bucket: &Bucket) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let ((status, spare), head) = (Self::load(bucket, SPARE)?, Self::read(bucket)?.head);
            let is_same =
                |it: Self| (&it.store, &it.snapshots, &it.record) == (&head.store, &head.snapshots, &head.record);
            let condition = status.as_ref().map_or(Condition::Absent, Condition::Unchanged);
            if spare.is_some_and(is_same) || bucket.put(SPARE, bucket.seal_json(SPARE, &head)?, condition)? {
                return Ok(());
            }
        }
        Err(refused(bucket, SPARE))
    }

    pub fn is_held_by(&self, holder: &str) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.holder == holder)
    }

    pub fn has(&self, stamp: u64) -> bool {
        self.snapshots.iter().any(|entry| entry.stamp == stamp)
    }
}

fn refused(bucket: &Bucket, name: &str) -> Error {
    failed(format_args!("the server refuses every conditional write of {}", bucket.url(name)))
}

fn not_a_store(bucket: &Bucket, reason: &str) -> Error {
    Error::NotAStore { path: bucket.settings.url.clone().into(), reason: reason.into() }
}
