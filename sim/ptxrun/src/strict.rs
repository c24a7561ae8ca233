//! What a strict launch adds: turns in a random order, garbage in shared memory, and a watch for races there.

/// One byte of shared memory since the last barrier.
#[derive(Clone, Copy, Default, PartialEq)]
enum Use {
    #[default]
    Idle,
    /// Only this thread has touched it, in these ways.
    By(u32, Access),
    /// Several have, all in this way.
    Many(Access),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Atomic,
    Write,
}

pub struct Strict {
    random: u64,
    uses: Vec<Use>,
    /// The offsets that are not idle.
    touched: Vec<usize>,
}

impl Strict {
    pub fn new(seed: u64, shared: usize) -> Self {
        Self { random: seed, uses: vec![Use::Idle; shared], touched: Vec::new() }
    }

    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        self.random >> 32
    }

    pub fn shuffle(&mut self, order: &mut [usize]) {
        (1..order.len()).for_each(|index| order.swap(index, self.random() as usize % (index + 1)));
    }

    /// All threads have met, so what follows cannot race with what has been.
    pub fn barrier(&mut self) {
        self.touched.drain(..).for_each(|offset| self.uses[offset] = Use::Idle);
    }

    /// Notes an access to shared memory, and says whether its outcome depends on the order of the threads.
    pub fn races(&mut self, thread: u32, access: Access, offset: usize, len: usize) -> bool {
        for (offset, used) in self.uses.iter_mut().enumerate().skip(offset).take(len) {
            *used = match *used {
                Use::Idle => {
                    self.touched.push(offset);
                    Use::By(thread, access)
                }
                Use::By(other, before) if other == thread => {
                    Use::By(thread, if before == access { access } else { Access::Write })
                }
                Use::By(_, before) | Use::Many(before) if before == access && access != Access::Write => {
                    Use::Many(access)
                }
                _ => return true,
            };
        }
        false
    }
}
