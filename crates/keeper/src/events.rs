//! What a job hears from a save or load, and says during one.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use gpunap_os::descriptors::is_readable;
use gpunap_protocol::keeper::Event;
use gpunap_protocol::{Channel, Failure, Result};
use parking_lot::Mutex;

/// Sends events from several threads.
pub struct Events<'a> {
    channel: &'a Channel,
    sending: Mutex<()>,
}

impl<'a> Events<'a> {
    pub fn new(channel: &'a Channel) -> Self {
        Self { channel, sending: Mutex::new(()) }
    }

    pub fn send(&self, event: Event, descriptors: &[BorrowedFd]) -> Result<()> {
        let _alone = self.sending.lock();
        self.channel.send_with(&Ok::<_, Failure>(event), descriptors)
    }

    pub fn progress(&self, bytes: u64) {
        if bytes > 0 {
            let _ = self.send(Event::Progress(bytes), &[]);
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
