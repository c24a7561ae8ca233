//! The side under test, through its public API.

use gpunap_ptxrun::Kernel;
use gpunap_shadow::{Module, Template, Tier};

use crate::case::Case;
use crate::ranges::Ranges;

/// A write in more pieces than this is judged by its hull, as a user of the API would have to treat it.
const MOST_RANGES: u64 = 1 << 20;

pub struct Predictor<'a> {
    kernel: &'a Kernel,
    template: Template,
}

impl<'a> Predictor<'a> {
    pub fn new(ptx: &str, kernel: &'a Kernel) -> Self {
        let ptx = Module::capture(ptx.as_bytes(), Some(90)).unwrap().open(Some(90)).unwrap();
        let template = ptx.template(kernel.name()).unwrap();
        let layout: Vec<_> = template.params().iter().map(|it| (it.offset, it.size)).collect();
        let expected: Vec<_> = kernel.params().iter().map(|it| (it.offset, it.size)).collect();
        assert_eq!(layout, expected, "the parameters of {}", kernel.name());
        Self { kernel, template }
    }

    /// The prediction, if it is proved.
    pub fn proved(&self, case: &Case) -> Option<Ranges> {
        let mut ranges = Vec::new();
        let tier = self.template.fill(case.grid, case.block, &case.params(self.kernel), &mut |write| {
            if write.range_count() > MOST_RANGES { ranges.push(write.hull()) } else { ranges.extend(write.ranges()) }
        });
        (tier == Tier::Proved).then(|| ranges.into_iter().collect())
    }
}
