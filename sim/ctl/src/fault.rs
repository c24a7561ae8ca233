//! Fault injection: rules that a test writes into a running process's control page.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::futex::{futex_wait, futex_wake};
use crate::page::Remote;
use crate::rules::{HANG, NAME_BYTES, Rule, SLOTS};

/// A fault to inject. The affected call does nothing but fail or wait.
///
/// ```no_run
/// # let pid = 1;
/// let armed = gpunap_simctl::Fault::fail(2).call("cuMemCreate").nth(3).arm(pid)?;
/// assert_eq!(armed.hit().as_deref(), Some("cuMemCreate"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fault {
    code: Option<i32>,
    name: String,
    nth: u64,
    repeat: bool,
}

impl Fault {
    /// The next call of any entry point fails with the `CUresult` `code`, once.
    pub fn fail(code: i32) -> Self {
        Self { code: Some(code), name: String::new(), nth: 1, repeat: false }
    }

    /// Calls wait until the [`Armed`] is dropped, and then run as usual.
    pub fn hang() -> Self {
        Self { code: None, name: String::new(), nth: 1, repeat: true }
    }

    /// Counts only calls of `name`: an exact symbol, or a name without suffixes for all its variants.
    pub fn call(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Starts at the `nth` matching call from now; the next is 1.
    pub fn nth(self, nth: u64) -> Self {
        Self { nth, ..self }
    }

    /// Affects every later matching call too.
    pub fn from_then_on(self) -> Self {
        Self { repeat: true, ..self }
    }

    /// Arms the fault in process `pid`, which must have made a call to the simulated driver.
    pub fn arm(&self, pid: u32) -> io::Result<Armed> {
        let invalid = |why: &str| Err(io::Error::new(ErrorKind::InvalidInput, why));
        if self.nth == 0 {
            return invalid("calls are counted from 1");
        }
        if self.code == Some(0) {
            return invalid("0 is not an error code");
        }
        if self.name.len() > NAME_BYTES || !(self.name.is_empty() || self.name.starts_with("cu")) {
            return invalid("not the name of a driver call");
        }
        let page = Remote::open(pid)?;
        let Some(slot) = (0..SLOTS).find(|slot| page.rules.taken.fetch_or(1 << slot, SeqCst) & (1 << slot) == 0) else {
            return Err(io::Error::other(format!("process {pid} already has {SLOTS} faults armed")));
        };
        let rule = &page.rules.slots[slot];
        rule.name.set(&self.name);
        rule.code.store(self.code.unwrap_or(HANG), SeqCst);
        rule.first.store(self.nth, SeqCst);
        rule.last.store(if self.repeat { u64::MAX } else { self.nth }, SeqCst);
        rule.seen.store(0, SeqCst);
        rule.fired.store(0, SeqCst);
        rule.generation.fetch_add(1, SeqCst);
        Ok(Armed { page, slot })
    }
}

/// An armed fault. Dropping it disarms the fault and releases the calls that hang on it.
#[must_use = "dropping it disarms the fault"]
pub struct Armed {
    page: Remote,
    slot: usize,
}

impl Armed {
    fn rule(&self) -> &Rule {
        &self.page.rules.slots[self.slot]
    }

    /// The symbol of the first call that was hit, if the fault has fired.
    pub fn hit(&self) -> Option<String> {
        (self.rule().fired.load(SeqCst) != 0).then(|| self.rule().hit.bytes().map(char::from).collect())
    }

    /// Waits up to `limit` for the fault to fire, and returns [`Armed::hit`].
    pub fn wait(&self, limit: Duration) -> Option<String> {
        let start = Instant::now();
        while self.hit().is_none() && start.elapsed() < limit {
            futex_wait(&self.rule().fired, 0, limit.saturating_sub(start.elapsed()));
        }
        self.hit()
    }

    /// How many matching calls have been made since the fault was armed.
    pub fn calls(&self) -> u64 {
        self.rule().seen.load(SeqCst)
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        self.rule().generation.fetch_add(1, SeqCst);
        futex_wake(&self.rule().generation);
        self.page.rules.taken.fetch_and(!(1 << self.slot), SeqCst);
    }
}
