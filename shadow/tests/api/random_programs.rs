//! Random integer programs with branches and loops, held against the interpreter. Unlike compiled kernels they wrap
//! around, compare across signedness and leave loops in odd ways.

use std::fmt::Write as _;

use gpunap_shadow::{Module, Tier};

use crate::{OUT, Random, Recorder, cases, kernel};

const CONSTANTS: [i64; 20] =
    [0, 1, 1, 2, 3, 4, 7, 8, 31, 32, 60, 255, 5000, -1, -3, -4, -32, 0x5555_5556, 0x7fff_fffc, -0x8000_0000];
const ARGUMENTS: [i32; 16] = [0, 1, 2, 3, 4, 5, 8, 13, 16, 21, 40, 70_000, -1, -9, i32::MAX - 6, i32::MIN + 2];
/// A launch that stores this often is stopped, and judged by what it has done.
const MOST_STORES: usize = 3000;

struct Generator {
    random: Random,
    text: String,
    labels: usize,
}

impl Generator {
    fn line(&mut self, line: std::fmt::Arguments) {
        writeln!(self.text, "{line}").unwrap();
    }

    fn register(&mut self) -> String {
        format!("%r{}", self.random.below(7))
    }

    fn operand(&mut self) -> String {
        if self.random.below(2) == 0 { self.register() } else { self.random.pick(&CONSTANTS).to_string() }
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("L{}", self.labels)
    }

    fn compare(&mut self, left: &str) {
        let (relation, right) = (self.random.pick(&["lt", "lt", "le", "gt", "ge", "eq", "ne", "ne"]), self.operand());
        let (kind, join) = (self.random.pick(&["s32", "u32"]), self.random.pick(&["", "", "", "", "and", "or", "xor"]));
        self.line(format_args!("mov.pred %p1, %p0; setp.{relation}.{kind} %p0, {left}, {right};"));
        if !join.is_empty() {
            self.line(format_args!("{join}.pred %p0, %p0, %p1;"));
        }
    }

    /// Compares something, and gives the guard to use.
    fn condition(&mut self) -> &'static str {
        let left = self.register();
        self.compare(&left);
        self.random.pick(&["@%p0", "@!%p0"])
    }

    fn arithmetic(&mut self) {
        let (to, a, b, c) =
            (format!("%r{}", 2 + self.random.below(5)), self.register(), self.operand(), self.operand());
        let (sign, small) = (self.random.pick(&["s", "u"]), self.random.pick(&[1, 2, 3, 4, 5, 8, 16]));
        let op = self.random.pick(&["add", "add", "add", "sub", "sub", "mul.lo", "mul.hi", "min", "max"]);
        let (logic, division) = (self.random.pick(&["and", "and", "or", "xor"]), self.random.pick(&["div", "rem"]));
        let (from, narrow) = (self.random.pick(&[0, 1, 2, 14]), self.random.pick(&[8, 16]));
        let line = match self.random.below(16) {
            0 => format!("mad.lo.s32 {to}, {a}, {b}, {c};"),
            1 | 2 => format!("{logic}.b32 {to}, {a}, {b};"),
            3 => format!("shl.b32 {to}, {a}, {};", self.random.pick(&["1", "3", "12", "30", "%r1"])),
            4 => format!("shr.{sign}32 {to}, {a}, {};", self.random.pick(&["1", "2", "5", "31", "%r1"])),
            5 => format!("{division}.{sign}32 {to}, {a}, {small};"),
            6 => format!("setp.ne.s32 %p2, %r1, 0; @%p2 {division}.{sign}32 {to}, {a}, %r1;"),
            7 => format!("bfe.{sign}32 {to}, {a}, {from}, {small}; bfi.b32 %r6, {a}, %r6, {from}, 2;"),
            8 => format!("{} {to}, {a};", self.random.pick(&["neg.s32", "not.b32", "abs.s32", "mov.b32"])),
            9 => format!("cvt.{sign}32.{sign}{narrow} {to}, {a};"),
            10 => format!("{} selp.b32 {to}, {a}, {b}, %p0;", self.condition()),
            11 => format!("mul.wide.{sign}32 %rd2, {a}, {b}; shr.{sign}64 %rd2, %rd2, 33; cvt.u32.u64 {to}, %rd2;"),
            _ => format!("{op}.{sign}32 {to}, {a}, {b};"),
        };
        self.line(format_args!("{line}"));
    }

    fn store(&mut self) {
        // Elements lie far enough apart for a miss by one to show.
        let (index, sign, size) = (self.register(), self.random.pick(&["s", "u"]), self.random.pick(&[4, 8192]));
        self.line(format_args!("mad.wide.{sign}32 %rd1, {index}, {size}, %rd0; st.global.u32 [%rd1], 0;"));
    }

    /// Every loop stores in each iteration, so that the store limit ends it.
    fn repeat(&mut self, depth: u32) {
        let (top, end, index) = (self.label(), self.label(), format!("%r{}", 2 + self.random.below(5)));
        let (step, tests_first) =
            (self.random.pick(&["1", "1", "-1", "4", "-4", "3", "%r1"]), self.random.below(3) == 0);
        self.line(format_args!("{top}: st.global.u8 [%rd0-2], 0;"));
        if tests_first {
            self.compare(&index);
            self.line(format_args!("@!%p0 bra {end};"));
        }
        self.block(depth, &end);
        self.line(format_args!("add.s32 {index}, {index}, {step};"));
        if !tests_first {
            self.compare(&index);
        }
        self.line(format_args!("{} bra {top}; {end}:", if tests_first { "" } else { "@%p0" }));
    }

    fn block(&mut self, depth: u32, escape: &str) {
        for _ in 0..=self.random.below(4) {
            match self.random.below(if depth < 2 { 10 } else { 7 }) {
                0..4 => self.arithmetic(),
                4 | 5 => self.store(),
                6 => {
                    let guard = self.condition();
                    self.line(format_args!("{guard} bra {escape};"));
                }
                7 => {
                    let (guard, other, end) = (self.condition(), self.label(), self.label());
                    self.line(format_args!("{guard} bra {other};"));
                    self.block(depth + 1, escape);
                    self.line(format_args!("bra {end}; {other}:"));
                    self.block(depth + 1, &end);
                    self.line(format_args!("{end}:"));
                }
                _ => self.repeat(depth + 1),
            }
        }
    }
}

fn program(seed: u64) -> String {
    let start = "mov.u32 %r5, 0; mov.u32 %r6, %tid.y; setp.lt.s32 %p0, %r2, %r0;\n";
    let mut generator = Generator { random: Random::new(seed), text: start.into(), labels: 0 };
    generator.block(0, "END");
    generator.block(1, "END");
    generator.store();
    kernel(&(generator.text + "END: ret;"))
}

#[test]
fn proved_sets_hold_what_random_programs_write() {
    let (programs, mut proved) = (cases(1500), 0);
    for seed in 0..programs {
        let text = program(seed);
        let template = Module::capture(text.as_bytes(), None).unwrap().open(None).unwrap().template("k").unwrap();
        let oracle = gpunap_ptxrun::Module::parse(&text).unwrap().kernel("k").unwrap();
        let mut random = Random::new(seed << 20);
        for _ in 0..8 {
            let (grid, block) = ([random.pick(&[1, 2, 3]), 1, 1], [random.pick(&[1, 4, 7]), random.pick(&[1, 2]), 1]);
            let (n, m) = (random.pick(&ARGUMENTS), random.pick(&ARGUMENTS));
            let params = [&OUT.to_le_bytes()[..], &n.to_le_bytes(), &m.to_le_bytes()].concat();
            let (mut writes, mut recorder) = (Vec::new(), Recorder { writes: Vec::new(), limit: MOST_STORES });
            if template.fill(grid, block, &params, &mut |write| writes.push(write)) != Tier::Proved {
                continue;
            }
            let outcome = oracle.launch(grid, block, 0, &params, &mut recorder);
            assert!(outcome.is_ok() || recorder.writes.len() == MOST_STORES, "{outcome:?} in\n{text}");
            proved += u64::from(!recorder.writes.is_empty());
            let mut ranges = Vec::new();
            for write in writes {
                if write.range_count() > 2000 { ranges.push(write.hull()) } else { ranges.extend(write.ranges()) }
            }
            recorder.writes.sort_unstable();
            recorder.writes.dedup();
            for (start, end) in recorder.writes {
                let is_covered = ranges.iter().any(|range| range.start <= start && end <= range.end);
                let offset = start.wrapping_sub(OUT) as i64;
                assert!(is_covered, "seed {seed} misses {offset} with {grid:?} {block:?} n={n} m={m}:\n{text}");
            }
        }
    }
    assert!(proved > programs * 2, "only {proved} launches were proved");
}
