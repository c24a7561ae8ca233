//! How large a client's pool should be.

use std::time::Duration;

use gpunap_engine::SLAB;

/// With less available host memory than this, nothing is prepared, and what is only prepared goes back.
pub const SCARCE: u64 = 4 << 30;
/// With less than this, suspended jobs spill.
pub const SHORT: u64 = 2 << 30;
/// Slabs that are added or pinned in one step of maintenance, which a save or load may have to wait for.
pub const STEP: usize = 8;
/// Slabs that are removed in one step. A resume often follows a suspend at once, and would wait for more.
pub const TRIM_STEP: usize = 2;
/// What is prepared for a first save unless a budget is given. How much of a job is zeros is not known until then.
pub const FIRST_SAVE: u64 = 2 << 30;
/// How long a job that has come back before keeps its headroom when it is suspended. Jobs that take turns would
/// otherwise have it pinned after each wake, and their next save would wait for that.
pub const NAP: Duration = Duration::from_secs(10);
/// Empty slabs that a running job keeps, for data that grows a little.
const SPARE: u64 = 2 * SLAB;
const MOST_HEADROOM: u64 = 2 << 30;

/// The empty slabs to have ready for zeros that become data, as those of a KV cache do. Pinning them within the next
/// save would take several times as long as filling them.
pub fn headroom(tracked_bytes: u64, zero_bytes: u64) -> u64 {
    zero_bytes.min(tracked_bytes / 16).min(MOST_HEADROOM) / SLAB * SLAB
}

/// Whether to pin all that a transfer needs before it starts. Threads fill fresh pages and copy faster than much memory
/// is pinned, so that is left to maintenance.
pub fn is_worth_pinning(unpinned_bytes: u64, lacking_bytes: u64) -> bool {
    unpinned_bytes <= STEP as u64 * SLAB && lacking_bytes <= SLAB
}

/// What decides the size of one pool.
#[derive(Clone, Copy)]
pub struct Sizing {
    /// What the first save is expected to need, while that is prepared for.
    pub expected: Option<u64>,
    /// The empty slabs to have ready for the next save, unless the job is parked.
    pub headroom: Option<u64>,
    /// What all pools together may still take ahead of need.
    pub budget: u64,
    /// The host's available memory.
    pub available: u64,
}

impl Sizing {
    /// The bytes to add in the next step to a pool that has `held`.
    pub fn growth(&self, held: u64) -> u64 {
        self.step(self.expected.unwrap_or(0).saturating_sub(held))
    }

    /// The same for a pool that has `spare` of its headroom left.
    pub fn refill(&self, spare: u64) -> u64 {
        self.step(self.headroom.unwrap_or(0).saturating_sub(spare) / SLAB * SLAB)
    }

    fn step(&self, wanted: u64) -> u64 {
        let affordable = self.budget.min(self.available.saturating_sub(2 * SCARCE)) / SLAB * SLAB;
        wanted.min(affordable).min(STEP as u64 * SLAB)
    }

    /// The bytes of empty slabs that may stay.
    pub fn spare(&self) -> u64 {
        if self.available < SCARCE { 0 } else { self.expected.or(self.headroom.map(|it| it.max(SPARE))).unwrap_or(0) }
    }
}

/// How long it takes at least until others have made `available` memory scarce.
pub fn time_to_scarcity(available: u64) -> Duration {
    const BYTES_PER_SECOND: f64 = 20e9;
    Duration::from_secs_f64((available.saturating_sub(SCARCE) as f64 / BYTES_PER_SECOND).clamp(0.05, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const AMPLE: Sizing =
        Sizing { expected: Some(10 * SLAB), headroom: Some(0), budget: u64::MAX, available: u64::MAX };

    #[test]
    fn a_pool_grows_in_steps_to_what_is_expected() {
        assert_eq!([0, 8 * SLAB, 10 * SLAB].map(|held| AMPLE.growth(held)), [8 * SLAB, 2 * SLAB, 0]);
        assert_eq!(Sizing { expected: Some(2 * MIB), ..AMPLE }.growth(0), 2 * MIB);
        assert_eq!(Sizing { expected: None, ..AMPLE }.growth(0), 0);
    }

    #[test]
    fn no_transfer_waits_for_much_to_be_pinned() {
        let cases = [(0, 0), (8 * SLAB, SLAB), (9 * SLAB, 0), (0, 2 * SLAB)];
        assert_eq!(cases.map(|(unpinned, lacking)| is_worth_pinning(unpinned, lacking)), [true, true, false, false]);
    }

    #[test]
    fn only_a_large_job_with_zeros_gets_headroom() {
        let jobs =
            [(32 << 30, 0), (512 * MIB, 512 * MIB), (16 << 30, 8 << 30), (64 << 30, 200 * MIB), (1 << 40, 1 << 39)];
        assert_eq!(jobs.map(|(tracked, zeros)| headroom(tracked, zeros)), [0, 0, 1 << 30, 3 * SLAB, MOST_HEADROOM]);
    }

    #[test]
    fn headroom_stays_and_is_refilled_within_the_budget() {
        let sizing = Sizing { expected: None, headroom: Some(12 * SLAB), ..AMPLE };
        assert_eq!([0, 9 * SLAB, 12 * SLAB - MIB].map(|spare| sizing.refill(spare)), [8 * SLAB, 3 * SLAB, 0]);
        assert_eq!((sizing.spare(), Sizing { budget: 0, ..sizing }.refill(0)), (12 * SLAB, 0));
    }

    #[test]
    fn it_grows_neither_past_the_budget_nor_near_scarcity() {
        assert_eq!(Sizing { budget: 2 * SLAB - 1, ..AMPLE }.growth(0), SLAB);
        assert_eq!(Sizing { available: 2 * SCARCE + SLAB - 1, ..AMPLE }.growth(0), 0);
    }

    #[test]
    fn what_is_prepared_stays_until_the_first_save_or_until_memory_is_scarce() {
        assert_eq!(AMPLE.spare(), 10 * SLAB);
        assert_eq!(Sizing { expected: None, ..AMPLE }.spare(), SPARE);
        assert_eq!(Sizing { expected: None, headroom: None, ..AMPLE }.spare(), 0);
        assert_eq!(Sizing { available: SCARCE - 1, ..AMPLE }.spare(), 0);
    }
}
