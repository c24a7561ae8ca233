//! What the cases share. A case is a function that takes a [`World`]; [`cases!`] says where it runs.

mod cgroup;
mod job;
pub mod machine;
mod process;
#[macro_use]
pub mod programs;
mod world;

use std::time::{Duration, Instant};

pub use cgroup::Cgroup;
pub use job::Job;
pub use process::{Outcome, Pending, signal};
pub use world::World;

pub const MIB: u64 = 1 << 20;
pub const CHUNK: u64 = gpunap_kernels::CHUNK as u64;

/// The longest wait for anything.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// The command's exit statuses.
pub mod exit {
    pub const FAILED: i32 = 1;
    pub const USAGE: i32 = 2;
    pub const NO_JOB: i32 = 3;
    pub const WRONG_STATE: i32 = 4;
    pub const BUSY: i32 = 5;
    pub const TIMEOUT: i32 = 6;
    pub const NO_GPU_MEMORY: i32 = 7;
    pub const NO_HOST_MEMORY: i32 = 8;
    pub const UNSUPPORTED: i32 = 9;
    pub const DAMAGED: i32 = 10;
}

/// Makes tests of a module's cases: `name: place, place;`.
///
/// | Place | Tests |
/// |---|---|
/// | `sim`, `gpu` | `sim::name`, `gpu::name` |
/// | `alone` | `gpu::alone::name`, which has the GPU to itself |
/// | `sim_both`, `gpu_both`, `alone_both` | those, and the same in a module `no_keeper` |
/// | `root`, `criu`, `cgroup` | `sim::name`, ignored for want of that |
macro_rules! cases {
    ($($name:ident: $($place:ident),+;)+) => {
        mod sim {
            $($(case!(sim $place $name);)+)+
            mod no_keeper {
                $($(case!(sim_no_keeper $place $name);)+)+
            }
        }
        mod gpu {
            $($(case!(gpu $place $name);)+)+
            mod no_keeper {
                $($(case!(gpu_no_keeper $place $name);)+)+
            }
            mod alone {
                $($(case!(alone $place $name);)+)+
                mod no_keeper {
                    $($(case!(alone_no_keeper $place $name);)+)+
                }
            }
        }
        // A misspelt place would make no test at all.
        $($(case!(known $place);)+)+
    };
}

/// The test, if any, that a module has for a place.
macro_rules! case {
    (sim sim $name:ident) => { case!(@ $name, [super], sim()); };
    (sim sim_both $name:ident) => { case!(sim sim $name); };
    (sim root $name:ident) => { case!(@ $name, [super], sim(), "needs root"); };
    (sim criu $name:ident) => { case!(@ $name, [super], sim(), "needs CRIU and root"); };
    (sim cgroup $name:ident) => { case!(@ $name, [super], sim(), "needs root and a memory cgroup"); };
    (sim_no_keeper sim_both $name:ident) => { case!(@ $name, [super super], sim().without_keeper()); };
    (gpu gpu $name:ident) => { case!(@ $name, [super], gpu(), "needs a GPU"); };
    (gpu gpu_both $name:ident) => { case!(gpu gpu $name); };
    (gpu_no_keeper gpu_both $name:ident) => { case!(@ $name, [super super], gpu().without_keeper(), "needs a GPU"); };
    (alone alone $name:ident) => { case!(@ $name, [super super], whole_gpu(), "needs a GPU"); };
    (alone alone_both $name:ident) => { case!(alone alone $name); };
    (alone_no_keeper alone_both $name:ident) => {
        case!(@ $name, [super super super], whole_gpu().without_keeper(), "needs a GPU");
    };
    (@ $name:ident, [$($up:ident)+], $make:ident() $(.$change:ident())? $(, $reason:literal)?) => {
        #[test]
        $(#[ignore = $reason])?
        fn $name() {
            $($up::)+$name($crate::support::World::$make()$(.$change())?)
        }
    };
    (known $place:ident) => { const _: $crate::support::Place = $crate::support::Place::$place; };
    ($module:ident $place:ident $name:ident) => {};
}

/// The places of [`cases!`].
#[allow(non_camel_case_types, dead_code)]
pub enum Place {
    sim,
    sim_both,
    gpu,
    gpu_both,
    alone,
    alone_both,
    root,
    criu,
    cgroup,
}

/// Tries until `attempt` gives something, for at most `limit`.
pub fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            None if started.elapsed() < limit => {
                std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_micros(500), Duration::from_millis(50)))
            }
            outcome => return outcome,
        }
    }
}

/// Waits for something to become true.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(poll(PATIENCE, || holds().then_some(())).is_some(), "waited in vain until {what}");
}

/// A number in a JSON object.
#[track_caller]
pub fn number(object: &serde_json::Value, key: &str) -> u64 {
    object[key].as_u64().unwrap_or_else(|| panic!("no number '{key}' in {object}"))
}

/// Seeded random numbers (xorshift64*).
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        (self.0.wrapping_mul(0x2545_f491_4f6c_dd1d) >> 16) % limit
    }
}
