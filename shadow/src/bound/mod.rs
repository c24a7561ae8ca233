//! Turns symbolic stores into a template: a program that bounds each address under the facts that guard it.
//!
//! Wraps are *erased*: replaced by the integer inside them, at the price of a check that it fits its type. A check is
//! one more bound that the program computes. A fact whose checks fail at a launch is not used for that launch, and an
//! address whose checks fail costs the launch its proof.

mod erase;
mod facts;
mod loops;
mod shape;
mod upper;

use std::rc::Rc;

use crate::exec::{Outcome, Store};
use crate::hash::FastMap;
use crate::program::{Builder, Linear};
use crate::symbolic::{Atom, AtomId, Lit, Poly, Rewrite, Terms, origin};
use crate::{Error, Param, Template, Tier, limits};
use erase::Erased;
use facts::{Context, ContextId};

/// A store whose address holds up to this many choices is bounded once for each combination.
const CHOICES: usize = 3;

struct Bounder {
    terms: Terms,
    program: Builder,
    contexts: Vec<Rc<Context>>,
    /// The context that a fact leads to from another.
    extended: FastMap<(ContextId, Lit), ContextId>,
    erased: FastMap<AtomId, Erased>,
    values: FastMap<Poly, Linear>,
    truths: FastMap<Lit, Linear>,
    uppers: FastMap<(ContextId, Poly, u8), Linear>,
    /// How deep `upper` has recursed.
    nesting: u32,
}

pub(crate) fn template(outcome: Outcome, params: Vec<Param>) -> Template {
    let Outcome { mut terms, stores, mut doubt } = outcome;
    let mut cases = Vec::new();
    for store in stores {
        split_cases(&mut terms, store, CHOICES, &mut cases);
    }
    cases.retain(|store| !(store.is_generic && terms.origin(store.address) == origin::PRIVATE));
    for store in cases.iter().filter(|store| terms.traits(store.address).opaque) {
        let (tier, reason) = fallback(&terms, store.address);
        if doubt.as_ref().is_none_or(|(worst, _)| tier > *worst) {
            doubt = Some((tier, reason.into()));
        }
    }
    if let Some((tier, reason)) = doubt {
        return Template::unproved(params, tier, reason);
    }
    let worst = cases.iter().map(|store| fallback(&terms, store.address).0).max().unwrap_or(Tier::Guessed);
    let mut bounder = Bounder {
        terms,
        program: Builder::new(),
        contexts: vec![Rc::new(Context::EMPTY)],
        extended: FastMap::default(),
        erased: FastMap::default(),
        values: FastMap::default(),
        truths: FastMap::default(),
        uppers: FastMap::default(),
        nesting: 0,
    };
    let built = bounder.patterns(&cases).and_then(|mut patterns| {
        let program = bounder.program.finish(&mut patterns);
        Error::check_limit(program.slots(), limits::OPERATIONS, "operations in a template")?;
        Ok((program, patterns))
    });
    match built {
        Ok((program, patterns)) => Template::proved(params, program, patterns),
        Err(error) => Template::unproved(params, worst, error.to_string()),
    }
}

/// The tier of a store that cannot be bounded, and why, supposing that its address is opaque.
fn fallback(terms: &Terms, address: Poly) -> (Tier, &'static str) {
    match terms.origin(address) {
        from if from & origin::VARIABLE != 0 => (Tier::Unknown, "it writes a variable of the module"),
        from if from & origin::MEMORY != 0 => (Tier::Unknown, "it writes through a pointer that it reads from memory"),
        from if from & origin::ARGUMENT == 0 => (Tier::Unknown, "an address does not come from an argument"),
        _ => (Tier::Guessed, "an index depends on data, or on arithmetic that is not followed"),
    }
}

/// Makes one store of each way in which the selections in an address can go, if they are few.
fn split_cases(terms: &mut Terms, store: Store, allowed: usize, cases: &mut Vec<Store>) {
    let atoms = if terms.is_spent() { Vec::new() } else { terms.varying_atoms(store.address) };
    let mut choices: Vec<_> = (atoms.into_iter())
        .filter_map(|id| if let Atom::Select(lit, ..) = terms.kind(id) { Some(lit) } else { None })
        .collect();
    // A selection inside another may come from a path that was not taken, so the outer one is decided first.
    let outermost = choices.first().copied();
    choices.sort_unstable();
    choices.dedup();
    let Some(choice) = outermost.filter(|_| choices.len() <= allowed) else { return cases.push(store) };
    for lit in [choice, !choice] {
        let mut rewrite = Rewrite::deciding(lit);
        let (mut facts, mut is_possible) = (Vec::new(), true);
        for &old in &store.facts {
            let new = rewrite.lit(terms, old);
            // What led to a value is needed to make sense of the first fact about it.
            is_possible &= (new == old || terms.assume(&mut facts, lit)) && terms.assume(&mut facts, new);
        }
        if is_possible && terms.assume(&mut facts, lit) {
            let address = rewrite.poly(terms, store.address);
            split_cases(terms, Store { address, facts, ..store }, allowed - 1, cases);
        }
    }
}
