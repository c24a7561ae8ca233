//! Loops, in two passes. The first runs the body on placeholders, to find how each register steps and what must hold
//! for another iteration. The second runs it once for all iterations, with the registers as functions of a counter.

use super::classify::{Prepared, for_each_result};
use super::state::{State, Value};
use super::{Edges, Machine};
use crate::symbolic::{Atom, AtomId, Cond, Interval, Lit, Mono, Poly, Rewrite, Terms, origin};
use crate::{Error, limits};

/// A register that the loop changes.
struct Carried {
    slot: usize,
    placeholder: Poly,
    initial: Poly,
    /// Its value in the next iteration, in terms of the placeholders.
    next: Option<Poly>,
    /// Its value in terms of the counter.
    solution: Option<Poly>,
}

/// The number of the current iteration.
#[derive(Clone, Copy)]
struct Counter {
    poly: Poly,
    atom: AtomId,
    /// Whatever the loop's body makes has a greater `id`.
    id: u32,
}

impl<'a> Machine<'a> {
    /// Runs the loop at `header`, and returns the edges that leave it.
    pub(super) fn repeat(&mut self, code: &Prepared<'a>, header: usize, mut state: State) -> Result<Edges, Error> {
        self.loop_depth += 1;
        Error::check_limit(self.loop_depth, limits::LOOP_DEPTH, "nested loops")?;
        let id = self.terms.fresh_id();
        let poly = self.terms.atom(Atom::Counter(id));
        let atom = self.terms.as_atom_id(poly).ok_or_else(|| Error::Unsupported("a loop cannot be counted".into()))?;
        let counter = Counter { poly, atom, id };
        let mut carried = self.loosen(code, header, &mut state);

        let was_rehearsal = std::mem::replace(&mut self.is_rehearsal, true);
        let (start, mut again) = (state.fork(&mut self.terms), None);
        for (_, state) in self.region(code, Some(header), start)?.into_iter().filter(|edge| edge.0 == header) {
            state.arrive(&mut again, &mut self.terms);
        }
        self.is_rehearsal = was_rehearsal;

        let terms = &mut self.terms;
        for register in &mut carried {
            match again.as_ref().map(|again| again.values[register.slot]) {
                Some(Value::Int(next)) => register.next = Some(next),
                Some(_) => {}
                None => register.solution = Some(register.initial),
            }
        }
        let mut solutions = solve(terms, &mut carried, counter);
        for register in &carried {
            state.values[register.slot] = Value::Int(register.solution.unwrap_or_else(|| unsolved(terms, register)));
        }
        let entry_facts = state.facts.clone();
        let mut conditions = Vec::new();
        for lit in again.iter().flat_map(|again| again.facts.iter().skip(entry_facts.len())) {
            let held = solutions.lit(terms, *lit);
            if terms.lit_traits(held).newest == id {
                conditions.push(held);
                state.facts.push(terms.cond(Cond::Repeated { counter: poly, held }));
            }
        }

        let mut exits = self.region(code, Some(header), state)?;
        exits.retain(|edge| edge.0 != header);
        for (_, exit) in &mut exits {
            self.terms.charge(conditions.len() * exit.facts.len() / 16);
            self.terms.check_steps()?;
            let mut ended = conditions.iter().filter(|&&held| exit.facts.contains(&!held));
            if let Some(last) = ended.find_map(|&held| last_iteration(&mut self.terms, held, counter, &entry_facts)) {
                settle(&mut self.terms, exit, counter, last);
            }
        }
        self.loop_depth -= 1;
        Ok(exits)
    }

    /// Puts a placeholder in each integer register that the loop sets, and forgets the other registers that it sets.
    fn loosen(&mut self, code: &Prepared<'a>, header: usize, state: &mut State) -> Vec<Carried> {
        let mut slots = Vec::new();
        for index in code.blocks[header].members.iter().flat_map(|&block| code.blocks[block].instructions.clone()) {
            self.terms.charge(1);
            let instruction = &code.function.instructions[index];
            for_each_result(instruction, code.classes[index], &mut |reg| slots.extend(code.slots[reg]));
        }
        self.terms.charge(slots.len() / 4);
        slots.sort_unstable();
        slots.dedup();
        let mut carried = Vec::new();
        for slot in slots {
            if let Value::Int(initial) = std::mem::replace(&mut state.values[slot], Value::Unknown) {
                let (id, origin) = (self.terms.fresh_id(), self.terms.origin(initial));
                let placeholder = self.terms.atom(Atom::Carried { id, origin });
                state.values[slot] = Value::Int(placeholder);
                carried.push(Carried { slot, placeholder, initial, next: None, solution: None });
            }
        }
        carried
    }
}

/// Finds closed forms, and returns the substitution of them for the placeholders.
fn solve(terms: &mut Terms, carried: &mut [Carried], counter: Counter) -> Rewrite {
    let solved = |terms: &Terms, carried: &[Carried]| {
        Rewrite::from_pairs(carried.iter().filter_map(|c| terms.as_atom_id(c.placeholder).zip(c.solution)))
    };
    for register in carried.iter_mut().filter(|register| register.solution.is_none()) {
        register.solution = stepping(terms, register, counter);
    }
    // A register may also be set from the stepping ones, as a wider copy of an index is.
    let mut stepped = solved(terms, carried);
    let previous = terms.offset(counter.poly, -1);
    let (mut back, mut first) = (Rewrite::of(counter.atom, previous), Rewrite::of(counter.atom, Poly::ZERO));
    for register in carried.iter_mut().filter(|register| register.solution.is_none()) {
        let next = register.next.map(|next| stepped.poly(terms, next));
        if let Some(next) = next.filter(|&next| terms.traits(next).newest <= counter.id) {
            let current = back.poly(terms, next);
            let is_closed = terms.traits(current).newest <= counter.id;
            register.solution = (is_closed && first.poly(terms, current) == register.initial).then_some(current);
        }
    }
    solved(terms, carried)
}

/// The closed form of a register that grows by the same amount in each iteration.
fn stepping(terms: &mut Terms, register: &Carried, counter: Counter) -> Option<Poly> {
    let next = register.next?;
    let (sum, kind) = match terms.as_atom(next) {
        Some(Atom::Wrap { of, bits, signed }) => (of, Some((bits, signed))),
        _ => (next, None),
    };
    let step = terms.sub(sum, register.placeholder);
    if terms.traits(step).newest >= counter.id {
        return None;
    }
    let travelled = terms.mul(step, counter.poly);
    let value = terms.add(register.initial, travelled);
    let Some((bits, signed)) = kind else { return Some(value) };
    // The wrapped form must also hold before the first step.
    let is_in_type = Interval::of_bits(bits, signed).contains(terms.range(register.initial));
    (is_in_type || bits == 64).then(|| terms.wrap(value, bits, signed))
}

/// A value for a register without a closed form, which keeps track of what it may point to.
fn unsolved(terms: &mut Terms, register: &Carried) -> Poly {
    let start = terms.origin(register.initial);
    let Some(next) = register.next else { return terms.opaque(start | origin::MEMORY) };
    let only_moves = terms
        .as_atom_id(register.placeholder)
        .is_some_and(|id| terms.terms(next).contains(&(Mono::of(id), 1)) && terms.origin(next) == origin::PRIVATE);
    terms.opaque(start | terms.origin(next) | if only_moves { 0 } else { origin::NUMBER })
}

/// If the loop goes on while `distance - step * counter` is not zero, the counter's value when it stops.
fn last_iteration(terms: &mut Terms, held: Lit, counter: Counter, entry_facts: &[Lit]) -> Option<Poly> {
    let (distance, step, bits) = terms.countdown(held, counter.poly)?;
    // With any other step, the first zero may come after the register has wrapped around.
    if step.count_ones() != 1 {
        return None;
    }
    let total = terms.offset(distance, step);
    let is_empty = terms.zero(total, bits);
    let is_positive = Interval::of_bits(bits, false).contains(terms.range(total)) && entry_facts.contains(&!is_empty);
    let distance =
        if is_positive && terms.content(total) % step == 0 { distance } else { terms.wrap(distance, bits, false) };
    Some(terms.div_by(distance, step))
}

/// Replaces the counter by its last value.
fn settle(terms: &mut Terms, exit: &mut State, counter: Counter, last: Poly) {
    let mut rewrite = Rewrite::of(counter.atom, last);
    for value in &mut exit.values {
        if let Value::Int(poly) = value
            && terms.traits(*poly).newest == counter.id
        {
            *poly = rewrite.poly(terms, *poly);
        }
    }
}
