//! Gives each store its pattern: a window, and the strides inside it.

use std::collections::BTreeMap;

use super::facts::ContextId;
use super::{Bounder, fallback};
use crate::exec::Store;
use crate::program::Linear;
use crate::program::pattern::{AXES, Axis, Pattern, Place};
use crate::symbolic::Poly;
use crate::{Error, Tier, limits};

/// Stores at constant distances from one another, under the same facts.
struct Family {
    /// The start and end of each, relative to the shared address.
    spans: Vec<(i128, i128)>,
    checks: Vec<super::erase::Check>,
    fallback: Tier,
}

impl Bounder {
    pub(super) fn patterns(&mut self, stores: &[Store]) -> Result<Vec<Pattern>, Error> {
        let mut families = BTreeMap::new();
        for store in stores {
            let (context, mut checks) = (self.context(&store.facts), Vec::new());
            let address = self.terms.reduce(store.address, 64);
            let address = self.erase_varying(address, &mut checks);
            let offset = self.terms.constant_term(address);
            let key = (context, self.terms.offset(address, -offset));
            let family =
                families.entry(key).or_insert(Family { spans: vec![], checks: vec![], fallback: Tier::Guessed });
            family.spans.push((offset, offset + i128::from(store.width)));
            family.checks.append(&mut checks);
            family.fallback = family.fallback.max(fallback(&self.terms, store.address).0);
            self.terms.check_steps()?;
        }
        let (mut patterns, mut count) = (Vec::<Pattern>::new(), 0);
        for ((context, address), mut family) in families {
            let (mut pattern, place) = self.pattern(context, address, &family);
            self.terms.check_steps()?;
            let is_hopeless = [pattern.exact, place.lowest, place.highest].contains(&Linear::NONE);
            if is_hopeless {
                return Err(Error::Unsupported("an index has no bound that follows from the arguments".into()));
            }
            family.spans.sort_unstable();
            family.spans.dedup_by(|next, run| {
                let is_near = next.0 < run.1 + i128::from(limits::GAP_BYTES);
                run.1 = if is_near { run.1.max(next.1) } else { run.1 };
                is_near
            });
            for (start, end) in family.spans {
                let [lowest, highest, base] = [place.lowest, place.highest, place.base].map(|at| at.plus(start));
                let place = Place { lowest, highest, base };
                pattern.width = (end - start) as u64;
                match patterns.last_mut() {
                    Some(last) if last.is_like(&pattern) => last.places.push(place),
                    _ => patterns.push(Pattern { places: vec![place], ..pattern.clone() }),
                }
                count += 1;
                Error::check_limit(count, limits::WRITES, "distinct stores")?;
            }
        }
        Ok(patterns)
    }

    /// A pattern without width or places, and the place of `address`.
    fn pattern(&mut self, context: ContextId, address: Poly, family: &Family) -> (Pattern, Place) {
        let (base, varying) = self.terms.split(address);
        let mut axes = self.axes(context, varying);
        let base = if axes.len() > AXES { Linear::NONE } else { self.value(base) };
        axes.truncate(AXES);
        let (reached, exact) = (self.contexts[context].reached, self.passes(context, &family.checks));
        let place = Place { lowest: self.lower(context, address), highest: self.upper(context, address), base };
        (Pattern { reached, exact, fallback: family.fallback, width: 0, axes, places: Vec::new() }, place)
    }

    /// Writes a varying polynomial as a sum of independent terms. A guarded index such as `%ctaid * %ntid + %tid`
    /// stays one term, so that its guard bounds it; a guard on the whole address is left to the window, which keeps
    /// the strides inside it.
    fn axes(&mut self, context: ContextId, mut rest: Poly) -> Vec<Axis> {
        let count = self.terms.variables(rest).len();
        let bounds = &self.contexts[context].bounds;
        let mut groups: Vec<_> = bounds.iter().map(|bound| (self.terms.variables(bound.0).len(), bound.0)).collect();
        groups.retain(|&(size, group)| (2..count).contains(&size) && self.is_dense(group));
        groups.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
        let mut axes = Vec::new();
        for (_, group) in groups {
            if let Some((step, smaller)) = self.terms.extract(rest, group) {
                axes.push(self.axis(context, step, group));
                rest = smaller;
            }
        }
        for mono in self.terms.variables(rest) {
            let (step, variable) = (self.terms.coefficient(rest, mono), self.terms.monomial(mono));
            axes.push(self.axis(context, step, variable));
        }
        axes
    }

    /// Whether an index has a term that no argument scales. Without one, treating it as a whole would lose its stride.
    fn is_dense(&self, index: Poly) -> bool {
        !self.terms.linear_terms(index).is_empty()
    }

    fn axis(&mut self, context: ContextId, step: Poly, index: Poly) -> Axis {
        let facts = self.facts_for(index, 2);
        Axis {
            step: self.value(step),
            first: self.below(context, index, facts),
            last: self.above(context, index, facts),
        }
    }
}
