//! The oracle is only as good as the interpreter, so its results on compiled kernels are checked against formulas.

use gpunap_ptxrun::Memory;

use crate::case::Case;
use crate::corpus::sources;
use crate::interpret::{BASE, Outcome};

struct Run {
    case: Case,
    outcome: Outcome,
}

impl Run {
    fn bytes<const N: usize>(&mut self, arg: usize, index: i64) -> [u8; N] {
        let mut bytes = [0; N];
        self.outcome.read((self.case.args[arg] + index * N as i64) as u64, &mut bytes).unwrap();
        bytes
    }

    fn float(&mut self, arg: usize, index: i64) -> f64 {
        f32::from_le_bytes(self.bytes(arg, index)).into()
    }

    /// Compares the matrix at argument 0 with `expected(row, column)`.
    fn check(&mut self, name: &str, [rows, columns, leading]: [i64; 3], expected: impl Fn(&mut Self, i64, i64) -> f64) {
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            let (got, wanted) = (self.float(0, row * leading + column), expected(self, row, column));
            assert!((got - wanted).abs() <= 1e-4 * (1.0 + wanted.abs()), "{name}[{row}][{column}]: {got} for {wanted}");
        }
    }
}

/// Runs a few cases of a kernel, after `adjust`.
fn runs(name: &str, adjust: impl Fn(&mut Case)) -> Vec<Run> {
    let subject = sources().into_iter().flat_map(|it| it.subjects).find(|it| it.kernel.name() == name).unwrap();
    let run = |seed| {
        let mut case = subject.case(seed, BASE);
        adjust(&mut case);
        Run { outcome: Outcome::of(&subject.kernel, &case), case }
    };
    (0..4).map(run).collect()
}

/// For `(out, in, columns, leading)` kernels: `formula` turns a row of input into a row of output.
fn check_rows(name: &str, formula: fn(&[f64], usize) -> f64) {
    for mut run in runs(name, |_| {}) {
        let (rows, columns, leading) = (i64::from(run.case.grid[0]), run.case.args[2], run.case.args[3]);
        let input: Vec<_> = (0..rows * columns).map(|index| run.float(1, index)).collect();
        run.check(name, [rows, columns, leading], |_, row, column| {
            formula(&input[(row * columns) as usize..][..columns as usize], column as usize)
        });
    }
}

#[test]
fn the_interpreter_computes_softmax_norms_and_scans() {
    for name in ["softmax", "row_softmax"] {
        check_rows(name, |row, at| row[at].exp() / row.iter().map(|x| x.exp()).sum::<f64>());
    }
    for name in ["layer_norm", "row_norm"] {
        check_rows(name, |row, at| {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64;
            (row[at] - mean) / (variance + 1e-5).sqrt()
        });
    }
    check_rows("running_sum", |row, at| row[..=at].iter().sum());
}

#[test]
fn the_interpreter_multiplies_matrices() {
    for name in ["matmul", "matmul_f32"] {
        for mut run in runs(name, |case| case.grid = [3, 4, 1]) {
            let [m, n, k, leading] = run.case.args[3..].try_into().unwrap();
            run.check(name, [m, n, leading], |run, row, column| {
                (0..k).map(|i| run.float(1, row * k + i) * run.float(2, i * n + column)).sum()
            });
        }
    }
}

#[test]
fn the_interpreter_multiplies_on_tensor_cores() {
    const HALVES: [(i64, f64); 5] = [(0x3c00, 1.0), (0xc000, -2.0), (0x3800, 0.5), (0x4200, 3.0), (0xb400, -0.25)];
    let with_halves = |case: &mut Case| {
        case.grid = [12, 1, 1];
        for arg in [1, 2] {
            let halves: Vec<_> = (0..2000).map(|_| case.pick(&HALVES.map(|(bits, _)| bits))).collect();
            case.args[arg] = case.values(&halves, 2);
        }
    };
    let half = |run: &mut Run, arg, index| {
        let bits = u16::from_le_bytes(run.bytes(arg, index));
        HALVES.iter().find(|(known, _)| *known == bits.into()).unwrap().1
    };
    for mut run in runs("matmul_f16", with_halves) {
        let [m, n, k, leading] = run.case.args[3..].try_into().unwrap();
        run.check("matmul_f16", [m, n, leading], |run, row, column| {
            (0..k).map(|i| half(run, 1, row * k + i) * half(run, 2, i * n + column)).sum()
        });
    }
}

#[test]
fn the_interpreter_returns_values_from_recursive_calls() {
    for mut run in runs("recursion", |_| {}) {
        if run.case.args[1] > 0 {
            assert_eq!(i64::from(i32::from_le_bytes(run.bytes(0, 0))), run.case.args[1]);
        }
    }
}
