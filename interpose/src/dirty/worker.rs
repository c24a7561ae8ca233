//! The background thread, which analyses kernels and folds full pages. It never calls the driver.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use gpunap_os::threads;
use gpunap_shadow::{Error, Ptx, Tier};

use super::event::Page;
use super::kernel::{Kernel, Stored, Verdict};
use super::tracker::{Tracker, tracker};
use super::trust;
use crate::{lock, poll};

/// The most pages that wait.
pub const PAGES: usize = 32;
/// The most decompressed PTX that is kept beside the latest module's.
const OPEN_BYTES: usize = 32 << 20;
/// How long it is kept when there is nothing to do.
const LINGER: Duration = Duration::from_secs(2);
const STACK: usize = 16 << 20;

struct Queue {
    full: VecDeque<Page>,
    spare: Vec<Page>,
    /// A kernel stays here until it has its verdict.
    kernels: VecDeque<(Arc<Kernel>, Arc<Stored>)>,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { full: VecDeque::new(), spare: Vec::new(), kernels: VecDeque::new() });
static WORK: Condvar = Condvar::new();

/// If the thread cannot start, kernels stay guessed and the calling threads fold for themselves.
fn wake(queue: MutexGuard<Queue>) {
    static STARTED: Once = Once::new();
    drop(queue);
    STARTED.call_once(|| _ = gpunap_os::threads::without_signals(|| threads::worker().stack_size(STACK).spawn(run)));
    WORK.notify_one();
}

/// Asks for a kernel's verdict.
pub fn analyse(kernel: Arc<Kernel>, code: Arc<Stored>) {
    let mut queue = lock(&QUEUE);
    queue.kernels.push_back((kernel, code));
    wake(queue);
}

/// Waits until every kernel has its verdict, but for no longer than `patience`.
pub fn await_verdicts(patience: Duration) {
    poll(Instant::now() + patience, || lock(&QUEUE).kernels.is_empty().then_some(()));
}

/// Puts an empty page in the place of `page`, unless too many wait.
#[cold]
pub fn exchange(page: &mut Page) -> bool {
    let mut queue = lock(&QUEUE);
    if queue.full.len() >= PAGES {
        return false;
    }
    let full = std::mem::replace(page, queue.spare.pop().unwrap_or_else(Page::new));
    if !full.is_empty() {
        queue.full.push_back(full);
        wake(queue);
    }
    true
}

/// Folds the page that has waited longest, if any. Since that takes the tracker, no page is in anybody's hands while
/// a checkpoint has it.
pub fn fold_one(tracker: &mut Tracker) -> bool {
    let Some(mut page) = lock(&QUEUE).full.pop_front() else { return false };
    tracker.fold(&mut page);
    lock(&QUEUE).spare.push(page);
    true
}

/// Only a job that fills pages pays enough for tracking to be given a rest.
fn fold_in_background() {
    let mut tracker = tracker();
    if fold_one(&mut tracker) {
        tracker.rest_if_useless();
    }
}

fn run() {
    let mut opened = Opened::default();
    loop {
        let is_idle = |queue: &mut Queue| queue.full.is_empty() && queue.kernels.is_empty();
        let (mut queue, _) =
            WORK.wait_timeout_while(lock(&QUEUE), LINGER, is_idle).unwrap_or_else(PoisonError::into_inner);
        if is_idle(&mut queue) {
            drop(queue);
            opened = Opened::default();
            drop(WORK.wait_while(lock(&QUEUE), is_idle));
            continue;
        }
        // Verdicts first while pages can wait: a launch that is folded before its verdict is only guessed.
        let next = queue.kernels.front().filter(|_| queue.full.len() < PAGES / 2).cloned();
        drop(queue);
        if let Some((kernel, code)) = next {
            let verdict = catch_unwind(AssertUnwindSafe(|| opened.judge(&kernel, &code)));
            let _ = kernel.verdict.set(verdict.unwrap_or_else(|_| Verdict::unproved(Tier::Unknown, "internal error")));
            lock(&QUEUE).kernels.pop_front();
        } else if catch_unwind(fold_in_background).is_err() {
            trust::lose("tracking has met an internal error");
        }
    }
}

/// The modules that were last decompressed, the latest last.
#[derive(Default)]
struct Opened(Vec<(Weak<Stored>, Result<Ptx, Error>)>);

impl Opened {
    fn open(&mut self, code: &Arc<Stored>) -> &Result<Ptx, Error> {
        let entry = match self.0.iter().position(|(known, _)| known.as_ptr() == Arc::as_ptr(code)) {
            Some(index) => self.0.remove(index),
            None => (Arc::downgrade(code), code.module.open(Some(code.architecture))),
        };
        let mut bytes = 0;
        let excess = self.0.iter().rposition(|(_, ptx)| {
            bytes += ptx.as_ref().map_or(0, |ptx| ptx.text().len()).max(OPEN_BYTES / 16);
            bytes > OPEN_BYTES
        });
        self.0.drain(..excess.map_or(0, |index| index + 1));
        self.0.push(entry);
        &self.0[self.0.len() - 1].1
    }

    fn judge(&mut self, kernel: &Kernel, code: &Arc<Stored>) -> Verdict {
        match self.open(code).as_ref().map_err(Error::clone).and_then(|ptx| ptx.template(&kernel.name)) {
            Ok(template) if template.tier() != Tier::Proved => Verdict::unproved(template.tier(), template.reason()),
            Ok(template) if template.params().iter().map(|it| it.offset..it.offset + it.size).eq(kernel.params()) => {
                Verdict::Template(template)
            }
            Ok(_) => Verdict::unproved(Tier::Guessed, "the driver lays its parameters out otherwise than its PTX"),
            Err(Error::NoSuchKernel { .. }) => Verdict::unproved(Tier::Guessed, "its module's PTX does not define it"),
            Err(error) => Verdict::unproved(Tier::Unknown, error),
        }
    }
}
