//! One launch with its buffers, and the means to draw it at random.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use gpunap_ptxrun::Kernel;

pub const CHUNK: i64 = 64 * 1024;
/// Every buffer of a case lies within this many bytes of the base. A wrapped 32-bit index needs 4 GiB.
pub const ARENA: usize = (4 << 30) + (64 << 20);
/// No stride makes a buffer span more than this.
const SPAN: i64 = 4 << 20;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }
}

fn pool(keep: u64, set: u64) -> Vec<u8> {
    let mut random = Random(keep);
    (0..2 * SPAN / 8).flat_map(|_| (random.next() & keep | set).to_le_bytes()).collect()
}

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| pool(u64::MAX, 0));
/// Single-precision numbers of either sign between 0.5 and 2, so that arithmetic on them leaves a trace.
static FLOATS: LazyLock<Vec<u8>> = LazyLock::new(|| pool(0x80ff_ffff_80ff_ffff, 0x3f00_0000_3f00_0000));

#[derive(Clone)]
pub struct Buffer {
    pub address: u64,
    /// What it holds before the launch.
    pub bytes: Cow<'static, [u8]>,
}

impl Buffer {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes.len() as u64
    }
}

pub struct Case {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    /// One value for each scalar parameter, and one for every eight bytes of a struct.
    pub args: Vec<i64>,
    pub buffers: Vec<Buffer>,
    random: Random,
    free: i64,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args = self.args.iter().map(|&arg| if arg < 1 << 32 { arg.to_string() } else { format!("{arg:#x}") });
        write!(f, "grid {:?} block {:?} args {}", self.grid, self.block, args.collect::<Vec<_>>().join(","))
    }
}

/// Two 32-bit fields of a struct.
pub fn pair(first: i64, second: i64) -> i64 {
    first & 0xffff_ffff | second << 32
}

pub fn float(value: f32) -> i64 {
    value.to_bits().into()
}

impl Case {
    /// `base` is a multiple of [`CHUNK`]. Apart from their addresses, cases do not depend on it.
    pub fn new(name: &str, seed: u64, base: u64) -> Self {
        let random = Random(name.bytes().fold(seed, |hash, byte| Random(hash ^ u64::from(byte)).next()));
        let (args, buffers) = (Vec::new(), Vec::new());
        Self { grid: [1; 3], block: [1; 3], shared: 0, args, buffers, random, free: base as i64 }
    }

    /// The packed parameter block. Triton's two trailing scratch pointers stay null.
    pub fn params(&self, kernel: &Kernel) -> Vec<u8> {
        let (mut block, mut args) = (vec![0; kernel.params_size()], self.args.iter());
        for param in kernel.params() {
            for (field, arg) in block[param.offset..][..param.size].chunks_mut(8).zip(&mut args) {
                field.copy_from_slice(&arg.to_le_bytes()[..field.len()]);
            }
        }
        assert_eq!(args.len(), 0, "{} got too many arguments", kernel.name());
        block
    }

    pub fn between(&mut self, low: i64, high: i64) -> i64 {
        low + (self.random.next() % (high - low + 1) as u64) as i64
    }

    fn one_in(&mut self, n: i64) -> bool {
        self.between(1, n) == 1
    }

    pub fn pick(&mut self, choices: &[i64]) -> i64 {
        choices[self.between(0, choices.len() as i64 - 1) as usize]
    }

    /// From 1 to `most`, with small values far likelier than a uniform draw makes them.
    pub fn size(&mut self, most: i64) -> i64 {
        let halvings = if self.one_in(2) { 0 } else { self.between(0, most.ilog2().into()) };
        self.between(1, most >> halvings)
    }

    /// A size that is now and then zero.
    pub fn count(&mut self, most: i64) -> i64 {
        if self.one_in(16) { 0 } else { self.size(most) }
    }

    /// A distance of at least `least` between `count` things made of `element`-byte units: dense, padded, or so
    /// wide that whole chunks lie between them.
    pub fn stride(&mut self, count: i64, element: i64, least: i64) -> i64 {
        let (least, most) = (least.max(1), SPAN / element / count.max(1));
        match self.between(0, 5) {
            0 => least,
            1 => least + self.between(1, 9),
            2 => least.max(1 << most.ilog2()),
            _ => self.between(least, most.max(least)),
        }
    }

    /// Finds room for `len` bytes. Often an end lies at a chunk boundary, where a small error changes the count.
    fn place(&mut self, len: i64, element: i64) -> i64 {
        let (align, boundary) = ((element & -element).min(16), (self.free / CHUNK + 3) * CHUNK);
        let address = match self.between(0, 4) {
            0 => boundary,
            1 => boundary - len % CHUNK,
            2 => boundary - len % CHUNK + align,
            _ => boundary + self.between(0, CHUNK),
        };
        self.free = address + len;
        address / align * align
    }

    fn sample(&mut self, pool: &'static [u8], address: i64, len: i64) -> i64 {
        let start = 8 * self.between(0, (pool.len() as i64 - len) / 8);
        self.buffers.push(Buffer { address: address as u64, bytes: pool[start as usize..][..len as usize].into() });
        address
    }

    /// Random bytes at a given address.
    pub fn bytes_at(&mut self, address: i64, len: i64) {
        self.sample(&BYTES, address, len);
    }

    /// An array of random bytes.
    pub fn array(&mut self, count: i64, element: i64) -> i64 {
        let address = self.place(count * element, element);
        self.sample(&BYTES, address, count * element)
    }

    /// An array whose elements are made of moderate single-precision numbers.
    pub fn floats(&mut self, count: i64, element: i64) -> i64 {
        let address = self.place(count * element, element);
        self.sample(&FLOATS, address, count * element)
    }

    /// An array of given values, each `element` bytes wide.
    pub fn values(&mut self, values: &[i64], element: i64) -> i64 {
        let address = self.place(values.len() as i64 * element, element);
        let bytes = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(element as usize)).collect();
        self.buffers.push(Buffer { address: address as u64, bytes });
        address
    }

    /// An array of 32-bit indexes from `low` to `high`.
    pub fn indexes(&mut self, count: i64, low: i64, high: i64) -> i64 {
        let indexes: Vec<_> = (0..count).map(|_| self.between(low, high)).collect();
        self.values(&indexes, 4)
    }

    /// A matrix with padded rows: its address, and the distance between rows in elements.
    pub fn matrix(&mut self, rows: i64, columns: i64, element: i64) -> (i64, i64) {
        let leading = self.stride(rows, element, columns);
        (self.array((rows - 1).max(0) * leading + columns, element), leading)
    }

    /// Sets the grid to cover `extent` with tiles of `tile`: exactly, with blocks to spare, or now and then short.
    pub fn tile<const N: usize>(&mut self, extent: [i64; N], tile: [i64; N]) {
        for axis in 0..N {
            let needed = ((extent[axis] + tile[axis] - 1) / tile[axis]).max(1);
            self.grid[axis] = match self.between(0, 5) {
                0 => self.between(1, needed),
                1 | 2 => needed + self.between(1, needed / 2 + 2),
                _ => needed,
            } as u32;
        }
    }

    fn any_block<const N: usize>(&mut self) -> [i64; N] {
        let sides: [&[i64]; 3] = [&[1, 7, 32, 33, 64, 100, 128, 256, 512], &[1, 3, 4, 8, 13, 16], &[1, 2, 3, 4, 6]];
        let block = std::array::from_fn(|_| self.pick(sides[N - 1]));
        self.block = std::array::from_fn(|axis| block.get(axis).map_or(1, |&side| side as u32));
        block
    }

    /// Chooses a block, and a grid for one thread per element of `extent`.
    pub fn cover<const N: usize>(&mut self, extent: [i64; N]) {
        let block = self.any_block();
        self.tile(extent, block);
    }

    /// Chooses a block and a grid with roughly `most` threads or fewer along each axis, and returns how many.
    pub fn threads<const N: usize>(&mut self, most: i64) -> [i64; N] {
        let block: [i64; N] = self.any_block();
        std::array::from_fn(|axis| {
            self.grid[axis] = self.size((most / block[axis]).max(1)) as u32;
            block[axis] * i64::from(self.grid[axis])
        })
    }

    /// Chooses up to `most` blocks, of one of these sizes. Returns their number and size.
    pub fn blocks(&mut self, most: i64, sizes: &[i64]) -> (i64, i64) {
        let (count, size) = (self.size(most), self.pick(sizes));
        (self.grid[0], self.block[0]) = (count as u32, size as u32);
        (count, size)
    }
}
