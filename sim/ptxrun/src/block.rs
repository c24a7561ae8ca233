//! The scheduler: blocks in order, and within a block threads in turns, with barriers between them.

use crate::ir::{Barrier, Inst, Op};
use crate::thread::{Launch, State, Thread};
use crate::{Error, warp};

pub fn run_grid(launch: &mut Launch, kernel: usize) -> Result<(), Error> {
    let mut threads: Vec<_> =
        (0..launch.block.iter().product()).map(|index| Thread::new(index, launch.block)).collect();
    for z in 0..launch.grid[2] {
        for y in 0..launch.grid[1] {
            for x in 0..launch.grid[0] {
                launch.ctaid = [x, y, z];
                threads.iter_mut().for_each(|thread| thread.start(launch.program, kernel));
                if let Some(strict) = &mut launch.strict {
                    launch.spaces.shared.fill_with(|| strict.random() as u8);
                    strict.barrier();
                }
                run_block(launch, &mut threads)?;
            }
        }
    }
    Ok(())
}

fn run_block<'a>(launch: &mut Launch<'a>, threads: &mut [Thread<'a>]) -> Result<(), Error> {
    let (mut warps, mut order) = (Vec::from_iter(0..threads.len().div_ceil(32)), Vec::from_iter(0..32));
    loop {
        if let Some(strict) = &mut launch.strict {
            strict.shuffle(&mut warps);
            strict.shuffle(&mut order);
        }
        for &warp in &warps {
            let end = threads.len().min(32 * warp + 32);
            let lanes = &mut threads[32 * warp..end];
            order.iter().try_for_each(|&lane| lanes.get_mut(lane).map_or(Ok(()), |thread| thread.run(launch)))?;
            if launch.strict.is_some() {
                are_together(lanes)?;
            }
            warp::complete(launch, lanes)?;
        }
        if let Some(strict) = &mut launch.strict
            && are_together(threads)?
        {
            strict.barrier();
        }
        if threads.iter().all(|thread| matches!(thread.state, State::Finished)) {
            return Ok(());
        }
        if !release_barrier(launch, threads) && !threads.iter().any(|thread| matches!(thread.state, State::Ready)) {
            return Err(Error::Deadlock);
        }
    }
}

/// Whether all of these threads wait at one instruction. It is an error if none can go on and they do not.
fn are_together(threads: &[Thread]) -> Result<bool, Error> {
    let place = |thread: &Thread| match thread.state {
        State::Waiting(inst) => Some((std::ptr::from_ref(inst), inst.line)),
        _ => None,
    };
    match threads.iter().find_map(place) {
        Some(first) if threads.iter().all(|thread| place(thread) == Some(first)) => Ok(true),
        Some((_, line)) if !threads.iter().any(|thread| matches!(thread.state, State::Ready)) => {
            Err(Error::Divergence { line })
        }
        _ => Ok(false),
    }
}

/// A thread at a barrier.
struct Arrival<'a> {
    inst: &'a Inst,
    kind: Barrier,
    id: u32,
    /// How many threads take part, where that is not all of them.
    expected: Option<usize>,
    vote: bool,
}

fn arrival<'a>(launch: &Launch, thread: &Thread<'a>) -> Option<Arrival<'a>> {
    let State::Waiting(inst @ &Inst { op: Op::Barrier(kind), .. }) = thread.state else { return None };
    let sources = thread.sources(launch, inst);
    let counted = inst.src.len() == if kind == Barrier::Sync { 2 } else { 3 };
    let expected = counted.then_some(sources[1] as u32 as usize);
    Some(Arrival { inst, kind, id: sources[0] as u32, expected, vote: sources[inst.src.len() - 1] & 1 != 0 })
}

/// Opens one barrier that all its threads have reached. Threads that have finished are not waited for.
fn release_barrier(launch: &Launch, threads: &mut [Thread]) -> bool {
    let live = threads.iter().filter(|thread| !matches!(thread.state, State::Finished)).count();
    let mut arrivals: Vec<_> =
        threads.iter_mut().filter_map(|thread| Some((arrival(launch, thread)?, thread))).collect();
    arrivals.sort_by_key(|(arrival, _)| arrival.id);
    let mut barriers = arrivals.chunk_by_mut(|(a, _), (b, _)| a.id == b.id);
    let Some(full) = barriers.find(|waiting| waiting.len() >= waiting[0].0.expected.unwrap_or(live).min(live)) else {
        return false;
    };
    let (count, votes) = (full.len(), full.iter().filter(|(arrival, _)| arrival.vote).count());
    for (arrival, thread) in full {
        let result = match arrival.kind {
            Barrier::Sync | Barrier::Count => votes as u64,
            Barrier::All => (votes == count).into(),
            Barrier::Any => (votes > 0).into(),
        };
        thread.put(arrival.inst, 0, result);
        thread.state = State::Ready;
    }
    true
}
