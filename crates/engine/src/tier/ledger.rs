//! Who holds what in a heap.
//!
//! Each pool fills slabs of its own, so that its end empties whole slabs. A chunk that it has offered is listed by its
//! fingerprint, and other pools may then hold it too. Such a chunk never changes, and stays until its last holder lets go.

use std::collections::BTreeMap;

use gpunap_chunk::{ChunkRef, Extent, Fingerprint, GRAIN, Result};

use super::listing::Listing;
use super::space::{Space, vacancies};

/// A pool's number in its heap.
pub(super) type PoolId = u64;

struct Account {
    space: Space,
    /// Whether the GPU copies straight to and from what it uses, so that none of that may be unpinned.
    is_direct: bool,
}

struct Slab {
    owner: PoolId,
    /// The bytes that each pool holds in it. None is 0.
    held: BTreeMap<PoolId, u64>,
}

#[derive(Default)]
pub(crate) struct Ledger {
    accounts: BTreeMap<PoolId, Account>,
    slabs: BTreeMap<u16, Slab>,
    last_id: PoolId,
}

impl Ledger {
    pub(super) fn join(&mut self) -> PoolId {
        self.last_id += 1;
        self.accounts.insert(self.last_id, Account { space: Space::new(GRAIN), is_direct: false });
        self.last_id
    }

    /// Closes a pool's account. Each of its slabs goes to whoever holds the most in it, and the empty ones are returned.
    pub(super) fn leave(&mut self, id: PoolId) -> Vec<u16> {
        let Some(Account { mut space, .. }) = self.accounts.remove(&id) else { return Vec::new() };
        let empty = space.trim(0, usize::MAX);
        for (&number, slab) in self.slabs.iter_mut().filter(|(_, slab)| slab.owner == id) {
            let holders = slab.held.iter().filter(|(holder, _)| self.accounts.contains_key(holder));
            if let Some((&heir, _)) = holders.max_by_key(|(_, bytes)| **bytes) {
                slab.owner = heir;
                self.accounts.entry(heir).and_modify(|account| account.space.inherit(number, &space));
            }
        }
        empty
    }

    pub(crate) fn has_others(&self) -> bool {
        self.accounts.len() > 1
    }

    /// The slabs of a pool that has joined and not left.
    pub(super) fn space(&mut self, id: PoolId) -> &mut Space {
        &mut self.account(id).space
    }

    fn account(&mut self, id: PoolId) -> &mut Account {
        self.accounts.entry(id).or_insert_with(|| Account { space: Space::new(GRAIN), is_direct: false })
    }

    /// Sets numbers aside for slabs that a pool is about to make.
    pub(super) fn claim(&mut self, id: PoolId, count: usize) -> Result<Vec<u16>> {
        let numbers = vacancies(count, |number| !self.slabs.contains_key(&number))?;
        self.slabs.extend(numbers.iter().map(|&number| (number, Slab { owner: id, held: BTreeMap::new() })));
        Ok(numbers)
    }

    /// Frees the number of a slab that is gone.
    pub(super) fn vacate(&mut self, number: u16) {
        self.slabs.remove(&number);
    }

    /// [`Space::take`] in a pool's own slabs.
    pub(super) fn take(&mut self, id: PoolId, lens: &[u32], taken: &mut Vec<Extent>) {
        let before = taken.len();
        self.space(id).take(lens, taken);
        self.count(id, &taken[before..], 1);
    }

    /// Has a pool hold each of these chunks that is listed.
    pub(super) fn find(&mut self, listing: &mut Listing, id: PoolId, wanted: &[Fingerprint]) -> Vec<Option<Extent>> {
        let found: Vec<_> = wanted.iter().map(|fingerprint| listing.hold(fingerprint)).collect();
        self.count(id, &found.iter().flatten().copied().collect::<Vec<_>>(), 1);
        found
    }

    /// Whether a pool may overwrite a chunk of its: it lies in its own slab and has no other holder. It is not listed then.
    pub(super) fn own(&mut self, listing: &mut Listing, id: PoolId, chunk: &ChunkRef) -> bool {
        let is_own = |at: Extent| self.slabs.get(&at.segment).is_some_and(|slab| slab.owner == id);
        chunk.at.is_some_and(is_own) && listing.withdraw(chunk)
    }

    /// Ends a pool's hold on chunks, and frees those that have no other holder.
    pub(super) fn release(&mut self, listing: &mut Listing, id: PoolId, chunks: &[ChunkRef]) {
        self.count(id, &chunks.iter().filter_map(|chunk| chunk.at).collect::<Vec<_>>(), -1);
        let freed: Vec<Extent> = chunks.iter().filter_map(|chunk| chunk.at.filter(|_| listing.let_go(chunk))).collect();
        for run in freed.chunk_by(|at, next| at.segment == next.segment) {
            let owner = self.slabs.get(&run[0].segment).and_then(|slab| self.accounts.get_mut(&slab.owner));
            owner.into_iter().for_each(|owner| owner.space.give(run));
        }
    }

    /// The slabs that a pool owns or holds chunks in.
    pub(super) fn used_by(&self, id: PoolId) -> Vec<u16> {
        let own = self.accounts.get(&id).into_iter().flat_map(|account| account.space.numbers());
        let others = self.slabs.iter().filter(|(_, slab)| slab.owner != id && slab.held.contains_key(&id));
        own.chain(others.map(|(&number, _)| number)).collect()
    }

    pub(super) fn set_direct(&mut self, id: PoolId, is_direct: bool) {
        self.account(id).is_direct = is_direct;
    }

    /// Whether a slab has to stay pinned.
    pub(super) fn is_used_directly(&self, number: u16) -> bool {
        let users = self.slabs.get(&number).into_iter().flat_map(|slab| slab.held.keys().chain([&slab.owner]));
        users.filter_map(|id| self.accounts.get(id)).any(|account| account.is_direct)
    }

    /// What a pool holds in others' slabs, and at least how much others hold in its own.
    pub(super) fn borrowed_and_lent(&self, id: PoolId) -> (u64, u64) {
        self.slabs.values().fold((0, 0), |(borrowed, lent), slab| {
            let of_others = slab.held.iter().filter(|(holder, _)| **holder != id).map(|(_, bytes)| *bytes);
            match slab.owner == id {
                true => (borrowed, lent + of_others.max().unwrap_or(0)),
                false => (borrowed + slab.held.get(&id).unwrap_or(&0), lent),
            }
        })
    }

    fn count(&mut self, id: PoolId, extents: &[Extent], sign: i64) {
        for run in extents.chunk_by(|at, next| at.segment == next.segment) {
            let Some(Slab { held, .. }) = self.slabs.get_mut(&run[0].segment) else { continue };
            let change = sign * run.iter().map(|at| i64::from(at.len)).sum::<i64>();
            match held.get(&id).unwrap_or(&0).saturating_add_signed(change) {
                0 => held.remove(&id),
                bytes => held.insert(id, bytes),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: u64 = 4096;

    /// Pools whose chunks are numbers, and what each place in the heap has been given.
    #[derive(Default)]
    struct Model {
        ledger: Ledger,
        listing: Listing,
        pools: Vec<(PoolId, Vec<ChunkRef>)>,
        written: HashMap<(u16, u64), Fingerprint>,
    }

    impl Model {
        /// As a save does it.
        fn store(&mut self, pool: usize, chunk: usize, contents: u64) {
            let (ledger, listing, (id, chunks)) = (&mut self.ledger, &mut self.listing, &mut self.pools[pool]);
            let (old, fingerprint) = (chunks[chunk], Fingerprint([contents; 4]));
            let found = ledger.find(listing, *id, &[fingerprint])[0];
            let mut taken: Vec<_> =
                found.or(old.at.filter(|_| found.is_none() && ledger.own(listing, *id, &old))).into_iter().collect();
            if found.is_some() || taken.is_empty() {
                ledger.release(listing, *id, &[old]);
            }
            ledger.take(*id, &[1024], &mut taken);
            if taken.is_empty() {
                let number = ledger.claim(*id, 1).unwrap()[0];
                ledger.space(*id).add(number, SIZE);
                ledger.take(*id, &[1024], &mut taken);
            }
            if found.is_none() {
                self.written.insert((taken[0].segment, taken[0].offset), fingerprint);
            }
            chunks[chunk] = ChunkRef { fingerprint, at: Some(taken[0]) };
        }

        fn trim(&mut self, id: PoolId) {
            let numbers = self.ledger.space(id).trim(0, usize::MAX);
            self.remove(numbers);
        }

        fn remove(&mut self, numbers: Vec<u16>) {
            for number in numbers {
                self.written.retain(|(slab, _), _| *slab != number);
                self.ledger.vacate(number);
            }
        }

        /// Ends a pool, and has a new one take its place.
        fn end(&mut self, pool: usize) {
            let (id, chunks) = std::mem::replace(&mut self.pools[pool], (self.ledger.join(), vec![ChunkRef::ZERO; 6]));
            self.ledger.release(&mut self.listing, id, &chunks);
            self.listing.prune();
            let numbers = self.ledger.leave(id);
            self.remove(numbers);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_pool_harms_another_and_nothing_outlasts_the_last(
            steps in prop::collection::vec((0..12u8, 0..3usize, 0..6usize, 1..8u64), 1..150),
        ) {
            let mut model = Model::default();
            model.pools = (0..3).map(|_| (model.ledger.join(), vec![ChunkRef::ZERO; 6])).collect();
            for (step, pool, chunk, contents) in steps {
                match step {
                    0 => model.end(pool),
                    1 => model.trim(model.pools[pool].0),
                    2..5 => model.listing.add(&model.pools[pool].1),
                    _ => model.store(pool, chunk, contents),
                }
                for chunk in model.pools.iter().flat_map(|(_, chunks)| chunks) {
                    let stored = chunk.at.map(|at| model.written.get(&(at.segment, at.offset)));
                    prop_assert!(stored.is_none_or(|stored| stored == Some(&chunk.fingerprint)));
                }
            }
            (0..3).for_each(|pool| model.end(pool));
            prop_assert!(model.ledger.slabs.is_empty() && model.listing.is_empty());
        }
    }

    #[test]
    fn pools_that_end_together_leave_no_slab_behind() {
        let mut model = Model::default();
        model.pools = (0..2).map(|_| (model.ledger.join(), vec![ChunkRef::ZERO])).collect();
        for pool in 0..2 {
            model.store(pool, 0, 7);
            model.listing.add(&model.pools[pool].1);
        }
        model.pools.iter().for_each(|(id, chunks)| model.ledger.release(&mut model.listing, *id, chunks));
        assert_eq!([1, 2].map(|id| model.ledger.leave(id)), [vec![0], vec![]]);
    }

    #[test]
    fn a_slab_stays_pinned_for_whoever_holds_a_chunk_in_it() {
        let mut model = Model::default();
        model.pools = (0..2).map(|_| (model.ledger.join(), vec![ChunkRef::ZERO])).collect();
        model.store(0, 0, 7);
        model.listing.add(&model.pools[0].1);
        model.ledger.set_direct(2, true);
        assert!(!model.ledger.is_used_directly(0));
        model.store(1, 0, 7);
        assert!(model.ledger.is_used_directly(0) && model.ledger.used_by(2) == [0]);
        assert_eq!([1, 2].map(|id| model.ledger.borrowed_and_lent(id)), [(0, 1024), (1024, 0)]);
    }
}
