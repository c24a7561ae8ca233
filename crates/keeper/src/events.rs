//! What a job hears from a save or load, and says during one.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use gpunap_os::descriptors::{is_readable, is_writable};
use gpunap_protocol::keeper::Event;
use gpunap_protocol::{Channel, Failure, Result};
use parking_lot::Mutex;

/// Sends events from several threads.
pub struct Events<'a> {
    channel: &'a Channel,
    /// The progress that is yet to be told. Its lock is held for each send.
    untold: Mutex<u64>,
}

impl<'a> Events<'a> {
    pub fn new(channel: &'a Channel) -> Self {
        Self { channel, untold: Mutex::new(0) }
    }

    pub fn send(&self, event: Event, descriptors: &[BorrowedFd]) -> Result<()> {
        let _alone = self.untold.lock();
        self.channel.send_with(&Ok::<_, Failure>(event), descriptors)
    }

    /// Never waits for the reader. A snapshot's taker reads nothing until CRIU has ended, and the copy is to run beside that.
    pub fn progress(&self, bytes: u64) {
        let mut untold = self.untold.lock();
        *untold += bytes;
        if *untold > 0 && is_writable(self.channel.stream()) {
            let _ = self.channel.send(&Ok::<_, Failure>(Event::Progress(std::mem::take(&mut untold))));
        }
    }

    /// Whether the job has hung up.
    pub fn are_unheard(&self) -> bool {
        self.channel.has_hung_up()
    }

    /// Whether the job has sent `()`, now or within `patience`.
    pub fn hear(&self, patience: Duration) -> Result<bool> {
        if is_readable(self.channel.stream(), patience) { self.channel.receive().map(|()| true) } else { Ok(false) }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::os::unix::net::UnixStream;

    use gpunap_protocol::keeper::next_event;

    use super::*;

    #[test]
    fn progress_that_nobody_reads_holds_nothing_up_and_is_told_later() {
        let (near, far) = UnixStream::pair().unwrap();
        // A send that would wait fails instead.
        near.set_nonblocking(true).unwrap();
        let (near, far, told) = (Channel::from(near), Channel::from(far), Cell::new(0));
        let events = Events::new(&near);
        for count in [100_000, 1] {
            (0..count).for_each(|_| events.progress(1));
            events.send(Event::Saved(0), &[]).unwrap();
            next_event(&far, &|bytes| told.set(told.get() + bytes)).unwrap();
        }
        assert_eq!(told.get(), 100_001);
    }
}
