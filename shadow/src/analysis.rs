//! From a kernel's PTX to its template.

use crate::{Error, Ptx, Template, Tier, bound, exec};

impl Ptx {
    /// Analyses a kernel. It fails only if the kernel or its parameters cannot be found: a body that cannot be
    /// parsed or followed gives a template of tier unknown.
    pub fn template(&self, kernel: &str) -> Result<Template, Error> {
        let params = self.params(kernel)?;
        let template = match exec::run(self, kernel, &params) {
            Ok(outcome) => bound::template(outcome, params),
            Err(error) => Template::unproved(params, Tier::Unknown, error.to_string()),
        };
        if !self.is_what_runs() && template.tier() == Tier::Proved {
            let reason = "the device runs code built for another architecture than the PTX";
            return Ok(Template::unproved(template.params().to_vec(), Tier::Guessed, reason.into()));
        }
        if template.tier() == Tier::Proved && self.source(kernel).is_some_and(|it| it.contains(".blocksareclusters")) {
            let reason = "its launch dimensions count clusters, not blocks";
            return Ok(Template::unproved(template.params().to_vec(), Tier::Guessed, reason.into()));
        }
        Ok(template)
    }
}
