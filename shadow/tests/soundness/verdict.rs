//! Holds predictions against what was written, and gathers every failure before reporting.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::case::Case;
use crate::corpus::{Class, Subject};
use crate::ranges::Ranges;

const KERNELS_TO_PROVE: usize = 40;
const RATIO_LIMIT: f64 = 1.1;

#[derive(Default)]
pub struct Verdict {
    kernels: BTreeSet<String>,
    writers: BTreeSet<String>,
    /// Kernels with a proved prediction for a launch that wrote something.
    proved: BTreeSet<String>,
    cases: usize,
    proved_cases: usize,
    worst_ratio: f64,
    /// By kernel and kind of failure: how often it happened, and the first time.
    failures: BTreeMap<(String, &'static str), (usize, String)>,
}

impl Verdict {
    pub fn fail(&mut self, subject: &Subject, case: &Case, kind: &'static str, detail: String) {
        let key = (subject.kernel.name().to_owned(), kind);
        self.failures.entry(key).or_insert_with(|| (0, format!("{detail}; {case}"))).0 += 1;
    }

    /// `proved` is the prediction, if it is in the proved tier.
    pub fn judge(&mut self, subject: &Subject, case: &Case, written: &Ranges, proved: Option<Ranges>) {
        let name = subject.kernel.name();
        self.cases += 1;
        self.kernels.insert(name.to_owned());
        if !written.is_empty() {
            self.writers.insert(name.to_owned());
        }
        let Some(proved) = proved else {
            if subject.class == Class::Affine {
                self.fail(subject, case, "not proved", "the kernel is affine".to_owned());
            }
            return;
        };
        self.proved_cases += 1;
        if !written.is_empty() {
            self.proved.insert(name.to_owned());
        }
        if let Some(address) = written.first_outside(&proved) {
            self.fail(subject, case, "UNSOUND", format!("{address:#x} was written but not predicted"));
        }
        if subject.class == Class::Affine {
            let (predicted, real) = (proved.chunks(), written.chunks());
            let ratio = if predicted == real { 1.0 } else { predicted as f64 / real as f64 };
            self.worst_ratio = self.worst_ratio.max(ratio);
            if ratio > RATIO_LIMIT {
                self.fail(subject, case, "too wide", format!("{predicted} chunks predicted, {real} written"));
            }
        }
    }

    /// Panics unless everything held.
    pub fn conclude(&self) {
        let failures = self
            .failures
            .iter()
            .map(|((name, kind), (count, first))| format!("{name}: {kind} in {count} cases. The first: {first}\n"));
        assert!(self.failures.is_empty(), "\n{}", failures.collect::<String>());
        assert_eq!(self.kernels.difference(&self.writers).next(), None, "a kernel never wrote anything");
        assert!(self.proved.len() >= KERNELS_TO_PROVE, "only {} kernels were proved", self.proved.len());
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kernels, proved) = (self.kernels.len(), self.proved.len());
        let failures: usize = self.failures.values().map(|(count, _)| count).sum();
        write!(f, "{kernels} kernels, {} cases; proved: {proved} kernels, {} cases; ", self.cases, self.proved_cases)?;
        write!(f, "worst chunk ratio on affine kernels {:.3}; {failures} failures", self.worst_ratio)
    }
}
