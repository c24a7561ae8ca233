//! Changes that a weak fingerprint would miss, and random histories. Every chunk is a trial of its own, so one cycle
//! tries hundreds.

use crate::support::{CHUNK, MIB, Random, World, number};

cases! {
    small_changes_are_all_found: sim_both, gpu;
    the_last_byte_of_an_odd_buffer_counts: sim_both, gpu;
    random_histories_come_back: sim_both, gpu_both;
}

const CHUNKS: u64 = 256;

/// A change to the chunk at `base`, as commands. With `k`, the kinds take turns.
fn mutation(random: &mut Random, k: u64, base: u64) -> String {
    // Two different words, half of the time at a distance that is a power of two.
    let mut pair = |width: u64| {
        let words = CHUNK / width;
        let first = random.below(words);
        let distance = [1 + random.below(words - 1), 1 << random.below(words.ilog2().into())][random.below(2) as usize];
        (base + first * width, base + (first + distance) % words * width)
    };
    match k % 8 {
        kind @ 0..3 => {
            let width = 4 << kind;
            let (first, second) = pair(width);
            format!("swap 0 {first} {second} {width}")
        }
        // The signs of two halves, floats or doubles.
        kind @ 3..6 => {
            let width = 2 << (kind - 3);
            let (first, second) = pair(width);
            format!("flip 0 {} 128; flip 0 {} 128", first + width - 1, second + width - 1)
        }
        6 => format!("flip 0 {} {}", base + random.below(CHUNK), 1 << random.below(8)),
        _ => format!("fill 0 {} 8 0", pair(8).0),
    }
}

fn small_changes_are_all_found(world: World) {
    let mut random = Random(0x5eed);
    let job = world.puppet(&format!("alloc 0 {}; alloc 1 4M; fill 1 0 2M 0", CHUNKS * CHUNK));
    job.cycle();
    for round in 0..3 {
        let chosen: Vec<u64> = (0..CHUNKS).filter(|_| random.below(4) > 0).collect();
        chosen.iter().for_each(|chunk| _ = job.obey(mutation(&mut random, chunk + round, chunk * CHUNK)));
        // A chunk of zeros gets a single bit, and a chunk of data turns to zeros.
        job.obey(format!("flip 1 {} {}", round * CHUNK + random.below(CHUNK), 1 << random.below(8)));
        job.obey(format!("fill 1 {} {CHUNK} 0", 2 * MIB + round * CHUNK));
        // Two whole chunks change places.
        job.obey(format!("swap 1 3M {} {CHUNK}", 3 * MIB + (round + 1) * CHUNK));
        let report = job.cycle();
        job.verify();
        assert_eq!(number(&report, "moved_bytes"), (chosen.len() as u64 + 3) * CHUNK, "in round {round}");
    }
}

fn the_last_byte_of_an_odd_buffer_counts(world: World) {
    let sizes = [1, 4097, MIB - 1, MIB + 1, MIB + CHUNK - 1, 2 * MIB - 1, 2 * MIB + 1, 3 * MIB + CHUNK + 13];
    let job = world.puppet("");
    let to_each = |command: &dyn Fn(usize, u64) -> String| {
        sizes.into_iter().enumerate().for_each(|(buffer, size)| _ = job.obey(command(buffer, size)));
        job.cycle();
        job.verify();
    };
    to_each(&|buffer, size| format!("alloc {buffer} {size}"));
    to_each(&|buffer, size| format!("flip {buffer} {} 128", size - 1));
    to_each(&|buffer, size| format!("fill {buffer} 0 {size} 0; flip {buffer} {} 1", size - 1));
}

fn random_histories_come_back(world: World) {
    let mut random = Random(0xc0ffee + u64::from(world.has_keeper));
    let job = world.puppet("");
    // Each buffer's size, and whether the program has mapped it itself.
    let mut buffers: [Option<(u64, bool)>; 8] = [None; 8];
    for _ in 0..if world.is_gpu { 4 } else { 10 } {
        for _ in 0..if world.is_gpu { 40 } else { 12 } {
            let buffer = random.below(8) as usize;
            job.obey(step(&mut random, buffer, &mut buffers[buffer]));
        }
        job.suspend(["", "", "", "--full", "--check", "--full --check"][random.below(6) as usize]);
        job.resume(["", "", "", "--drop-cache"][random.below(4) as usize]);
        job.verify();
    }
}

fn step(random: &mut Random, buffer: usize, known: &mut Option<(u64, bool)>) -> String {
    let Some((size, mapped)) = *known else {
        let mapped = random.below(3) == 0;
        let size = if mapped { 2 * MIB * (1 + random.below(2)) } else { 128 + random.below(5 * MIB) };
        *known = Some((size, mapped));
        return format!("{} {buffer} {size}", if mapped { "vmm" } else { "alloc" });
    };
    let offset = random.below(size);
    let length = 1 + random.below(size - offset);
    match random.below(8) {
        0 => {
            *known = None;
            format!("free {buffer}")
        }
        1 if mapped => format!("remap {buffer}"),
        2 => format!("launch {buffer}"),
        3 | 4 => format!("fill {buffer} {offset} {length} 0"),
        5 => format!("flip {buffer} {offset} {}", 1 << random.below(8)),
        _ => format!("fill {buffer} {offset} {length} {}", 1 + random.below(1 << 20)),
    }
}
