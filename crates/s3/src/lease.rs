//! One writer at a time. The holder is a local copy: the processes that share one take turns by its locks.
//!
//! Clocks only decide when to take over. What keeps a writer that has lost the lease from committing is that lease and
//! snapshots are in the same object.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use gpunap_store::{Error, Result};

use crate::bucket::{Bucket, Condition, Status};
use crate::errors::failed;
use crate::head::{Head, Lease, Races};

const PROBE: &str = "probe";
/// Servers give times in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);

/// Takes the lease, if it is free or its holder has stopped renewing it, and if `check` agrees. Returns the head.
pub fn acquire(bucket: &Bucket, holder: &str, check: impl Fn(&Head) -> Result<()>) -> Result<Head> {
    let (settings, mut watched, mut races) = (&bucket.settings, None, Races::default());
    check(&Head::read(bucket)?.head)?;
    let (now, probed) = (probe(bucket)?, Instant::now());
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    loop {
        let mut found = Head::read(bucket)?;
        check(&found.head)?;
        if let Some(lease) = found.head.lease.as_ref().filter(|lease| lease.holder != holder) {
            let (tag, written) = found.status.clone().map_or((None, now), |status| (status.tag, status.written));
            let age = now.duration_since(written).unwrap_or_default() + probed.elapsed();
            if *watched.get_or_insert(tag.clone()) != tag {
                let (url, host) = (&settings.url, &lease.host);
                return Err(Error::Leased(format!(
                    "a gpunap on {host} is writing to {url}; a store takes one writer at a time"
                )));
            }
            if age < Duration::from_secs(lease.seconds) + ROUNDING {
                std::thread::sleep(Duration::from_millis(250));
                continue;
            }
            tracing::info!(lease.host, ?age, "taking over from a silent writer");
        }
        if !found.head.is_held_by(holder) {
            found.head.turn = None;
        }
        found.head.lease =
            Some(Lease { holder: holder.into(), host: host.clone(), seconds: settings.timeout.as_secs() });
        if races.write(bucket, &found)? {
            return Ok(found.head);
        }
    }
}

/// Makes sure that the server honours both kinds of condition, and gives its time.
fn probe(bucket: &Bucket) -> Result<SystemTime> {
    let put = |condition| bucket.put(PROBE, Bytes::from_static(b"gpunap"), condition);
    let refuse = |what| failed(format_args!("the server of {} {what}, which a store needs", bucket.settings.url));
    put(Condition::Always)?;
    let status =
        bucket.get(PROBE, 64, &mut Vec::new())?.ok_or_else(|| refuse("does not return what was just written"))?;
    let other = Status { tag: Some(format!("\"{:032}\"", 0)), ..status };
    if put(Condition::Absent)? || put(Condition::Unchanged(&other))? {
        return Err(refuse("does not honour conditional writes (If-Match and If-None-Match)"));
    }
    Ok(status.written)
}

/// Writes the head anew, if the lease is still this holder's.
pub fn renew(bucket: &Bucket, holder: &str) -> Result<()> {
    Head::update(bucket, |head| Ok(head.is_held_by(holder))).map(drop)
}

pub fn release(bucket: &Bucket, holder: &str) -> Result<()> {
    Head::update(bucket, |head| Ok(head.lease.take_if(|lease| lease.holder == holder).is_some())).map(drop)
}
