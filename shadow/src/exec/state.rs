//! The registers and the known facts at a point in a function, and how two paths join.

use std::rc::Rc;

use crate::symbolic::{Cond, Lit, Poly, Terms};

/// A value stored in a `.param` variable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Field {
    pub offset: i128,
    pub bytes: usize,
    pub value: Poly,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    /// Not set on every path, or set to something that is not followed.
    Unknown,
    Int(Poly),
    Pred(Lit),
    /// A `.param` variable: the index of its list of fields.
    Record(u32),
}

#[derive(Clone)]
pub(super) struct State {
    pub values: Vec<Value>,
    /// What holds on every path to here, oldest first.
    pub facts: Vec<Lit>,
}

impl State {
    pub fn fork(&self, terms: &mut Terms) -> Self {
        terms.charge(1 + (self.values.len() + self.facts.len()) / 8);
        self.clone()
    }

    /// Makes this the state after it and `other` have joined.
    pub fn join(&mut self, other: &Self, terms: &mut Terms) {
        let shared = self.facts.iter().zip(&other.facts).take_while(|(a, b)| a == b).count();
        let (own, others) = (self.facts.split_off(shared), &other.facts[shared..]);
        terms.charge(1 + (self.values.len() + own.len() * others.len()) / 32);
        let only = |facts: &[Lit], unless: &[Lit]| -> Rc<[Lit]> {
            facts.iter().copied().filter(|lit| !unless.contains(lit)).collect()
        };
        let arms = [only(&own, others), only(others, &own)];
        self.facts.extend(own.iter().filter(|lit| others.contains(lit)));
        // A condition that is true on the first path and false on the second.
        let parting = arms[0].iter().copied().find(|&lit| arms[1].contains(&!lit));
        let mut came = parting.filter(|_| arms.iter().all(|arm| arm.len() == 1));
        let mut came = |terms: &mut Terms| {
            *came.get_or_insert_with(|| {
                let id = terms.fresh_id();
                terms.cond(Cond::Came { id, arms: arms.clone() })
            })
        };
        for (value, &other) in self.values.iter_mut().zip(&other.values).filter(|(a, b)| *a != *b) {
            *value = match (*value, other) {
                _ if terms.is_spent() => Value::Unknown,
                (Value::Int(a), Value::Int(b)) => {
                    Value::Int(parting.and_then(|lit| terms.select_without_choice(lit, a, b)).unwrap_or_else(|| {
                        let came = came(terms);
                        terms.select(came, a, b)
                    }))
                }
                (Value::Pred(a), Value::Pred(b)) => {
                    let came = came(terms);
                    Value::Pred(terms.choose(came, a, b))
                }
                _ => Value::Unknown,
            };
        }
    }

    /// Joins `self` into `place`, which may be empty.
    pub fn arrive(self, place: &mut Option<Self>, terms: &mut Terms) {
        match place {
            Some(earlier) => earlier.join(&self, terms),
            None => *place = Some(self),
        }
    }
}
