//! The meaning of integer and predicate instructions. Any form not listed here leaves its result unknown.

use super::Step;
use super::classify::space;
use super::state::Value;
use crate::op::Op;
use crate::ptx::Operand;
use crate::symbolic::{Atom, Lit, Poly, Rewrite, origin};

/// An integer type.
#[derive(Clone, Copy)]
pub(super) struct Type {
    pub bits: u32,
    pub signed: bool,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        let (kind, size) = name.split_at_checked(1)?;
        let bits = size.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
        matches!(kind, "b" | "u" | "s").then_some(Self { bits, signed: kind == "s" })
    }
}

impl Step<'_, '_> {
    /// Sets the instruction's results, or returns `None` if it is not followed.
    pub(super) fn compute(&mut self) -> Option<()> {
        let instruction = self.instruction;
        let (result, inputs) = instruction.operands.split_first()?;
        let (&last, options) = instruction.modifiers.split_last()?;
        let value = match instruction.opcode {
            "ld" => return self.load(),
            "st" => return self.store_param(),
            _ if last == "pred" => Value::Pred(self.logic(inputs)?),
            "setp" => return self.compare(result, inputs, options, Type::parse(last)?),
            "shfl" => return self.broadcast(result, inputs),
            "mov" if matches!(result, Operand::List(_)) => return self.unpack(result, inputs, Type::parse(last)?),
            "cvta" | "mapa" => Value::Int(self.convert_address(inputs.first()?, last)),
            "cvt" => {
                let ([to], [input]) = (options, inputs) else { return None };
                Value::Int(self.convert(input, Type::parse(last)?, Type::parse(to)?))
            }
            _ => {
                let kind = Type::parse(last)?;
                let poly = self.arithmetic(inputs, options, kind)?;
                let bits = if options == ["wide"] { kind.bits * 2 } else { kind.bits };
                Value::Int(self.machine.terms.reduce(poly, bits))
            }
        };
        self.set(result, value);
        Some(())
    }

    /// An operand, read as a value of the type.
    pub(super) fn typed(&mut self, operand: &Operand, kind: Type) -> Poly {
        let poly = self.integer(operand);
        self.machine.terms.wrap(poly, kind.bits, kind.signed)
    }

    fn arithmetic(&mut self, inputs: &[Operand], options: &[&str], kind: Type) -> Option<Poly> {
        let Type { bits, signed } = kind;
        let opcode = self.instruction.opcode;
        match (opcode, options, inputs) {
            ("mov", [], [Operand::List(parts)]) => return self.pack(parts, kind),
            ("selp", [], [a, b, condition]) => {
                let (a, b, condition) = (self.integer(a), self.integer(b), self.predicate(condition));
                let terms = &mut self.machine.terms;
                let (a, b) = (terms.reduce(a, bits), terms.reduce(b, bits));
                return Some(terms.select(condition, a, b));
            }
            ("bfe" | "bfi", [], [.., Operand::Number(from @ 0..64), Operand::Number(len @ 0..64)])
                if from + len <= bits.into() =>
            {
                return self.bit_field(&inputs[..inputs.len() - 2], *from as u32, *len as u32, signed);
            }
            _ => {}
        }
        let is_typed = matches!(opcode, "div" | "rem" | "min" | "max" | "abs") || matches!(options, ["wide" | "hi"]);
        let mut values = [Poly::ZERO; 3];
        for (index, (value, input)) in values.iter_mut().zip(inputs).enumerate() {
            *value = if is_typed && index < 2 { self.typed(input, kind) } else { self.integer(input) };
        }
        let ([a, b, c], terms) = (values, &mut self.machine.terms);
        Some(match (opcode, options, inputs.len()) {
            ("mov", [], 1) => a,
            ("add", [] | ["cc"], 2) => terms.add_registers(a, b, bits),
            ("sub", [] | ["cc"], 2) => terms.subtract(a, b),
            ("neg", [], 1) => terms.scale(a, -1),
            ("not", [], 1) => terms.complement(a),
            ("mul", [half], 2) | ("mad", [half], 3) => {
                let product = terms.mul(a, b);
                let product = match *half {
                    "lo" => product,
                    "wide" if bits < 64 => product,
                    "hi" => terms.div_by(product, 1 << bits),
                    _ => return None,
                };
                terms.add(product, c)
            }
            ("div", [], 2) => terms.divide(Op::Div, a, b, signed),
            ("rem", [], 2) => terms.divide(Op::Rem, a, b, signed),
            ("min", [], 2) => terms.apply(Op::Min, a, b),
            ("max", [], 2) => terms.apply(Op::Max, a, b),
            ("abs", [], 1) => {
                let negated = terms.scale(a, -1);
                terms.apply(Op::Max, a, negated)
            }
            ("and", [], 2) => terms.bitwise(Op::And, a, b, bits),
            ("or", [], 2) => terms.bitwise(Op::Or, a, b, bits),
            ("xor", [], 2) => terms.bitwise(Op::Xor, a, b, bits),
            ("shl", [], 2) => terms.shift_left(a, b, bits),
            ("shr", [], 2) => terms.shift_right(a, b, bits, signed),
            _ => return None,
        })
    }

    fn bit_field(&mut self, inputs: &[Operand], from: u32, len: u32, signed: bool) -> Option<Poly> {
        match (self.instruction.opcode, inputs) {
            ("bfe", [source]) => {
                let source = self.integer(source);
                Some(self.machine.terms.extract_field(source, from, len, signed))
            }
            ("bfi", [source, into]) => {
                let (source, into) = (self.integer(source), self.integer(into));
                let terms = &mut self.machine.terms;
                let (new, old) = (terms.field(source, 0, len), terms.field(into, from, len));
                let change = terms.sub(new, old);
                Some(terms.add_scaled(into, 1 << from, change))
            }
            _ => None,
        }
    }

    fn convert(&mut self, input: &Operand, from: Type, to: Type) -> Poly {
        let value = if to.bits > from.bits { self.typed(input, from) } else { self.integer(input) };
        let terms = &mut self.machine.terms;
        let value = if to.bits < from.bits { terms.truncate(value, to.bits) } else { value };
        // The register may be wider than the type, and is then filled according to it.
        terms.wrap(value, to.bits, to.signed)
    }

    fn convert_address(&mut self, input: &Operand, size: &str) -> Poly {
        let address = self.integer(input);
        let terms = &mut self.machine.terms;
        match (self.instruction.opcode, space(self.instruction)) {
            ("cvta", Some("global" | "param")) if size == "u64" => {
                terms.mark_pointer(address);
                address
            }
            ("cvta", Some("shared" | "local")) if !self.instruction.has("to") => terms.opaque(origin::PRIVATE),
            ("mapa", None) => terms.opaque(origin::PRIVATE),
            _ => terms.opaque(origin::NUMBER),
        }
    }

    /// The width of each of `count` parts of a register.
    fn part_bits(kind: Type, count: usize) -> Option<u32> {
        (matches!(count, 1 | 2 | 4) && kind.bits >= 8 * count as u32).then(|| kind.bits / count as u32)
    }

    fn pack(&mut self, parts: &[Operand], kind: Type) -> Option<Poly> {
        let bits = Self::part_bits(kind, parts.len())?;
        Some(parts.iter().rev().fold(Poly::ZERO, |higher, part| {
            let part = self.typed(part, Type { bits, signed: false });
            self.machine.terms.add_scaled(part, 1 << bits, higher)
        }))
    }

    fn unpack(&mut self, result: &Operand, inputs: &[Operand], kind: Type) -> Option<()> {
        let (Operand::List(parts), [input], 1) = (result, inputs, self.instruction.modifiers.len()) else {
            return None;
        };
        let (bits, whole) = (Self::part_bits(kind, parts.len())?, self.integer(input));
        for (index, part) in (0..).zip(parts) {
            let terms = &mut self.machine.terms;
            let value = match terms.as_atom(whole) {
                Some(Atom::Param { offset, bytes }) if bytes * 8 >= kind.bits as usize => {
                    let bytes = bits as usize / 8;
                    terms.atom(Atom::Param { offset: offset + index as usize * bytes, bytes })
                }
                _ => terms.div_by(whole, 1 << (index * bits)),
            };
            self.set(part, Value::Int(value));
        }
        Some(())
    }

    fn combine(&mut self, op: &str, a: Lit, b: Lit) -> Option<Lit> {
        let terms = &mut self.machine.terms;
        match op {
            "and" => Some(terms.and(a, b)),
            "or" => Some(terms.or(a, b)),
            "xor" => Some(terms.choose(a, !b, b)),
            _ => None,
        }
    }

    fn logic(&mut self, inputs: &[Operand]) -> Option<Lit> {
        match (self.instruction.opcode, inputs) {
            ("mov", [a]) => Some(self.predicate(a)),
            ("not", [a]) => Some(!self.predicate(a)),
            (op, [a, b]) => {
                let (a, b) = (self.predicate(a), self.predicate(b));
                self.combine(op, a, b)
            }
            _ => None,
        }
    }

    fn compare(&mut self, result: &Operand, inputs: &[Operand], options: &[&str], kind: Type) -> Option<()> {
        let ([relation, boolean @ ..], [a, b, other @ ..]) = (options, inputs) else { return None };
        let lit = if matches!(*relation, "eq" | "ne") {
            let (a, b) = (self.integer(a), self.integer(b));
            let difference = self.machine.terms.sub(a, b);
            self.machine.terms.zero(difference, kind.bits).negated_if(*relation == "ne")
        } else {
            let signed = kind.signed && matches!(*relation, "lt" | "le" | "gt" | "ge");
            let (a, b) = (self.typed(a, Type { signed, ..kind }), self.typed(b, Type { signed, ..kind }));
            let (greater, lesser, negate) = match *relation {
                "ge" | "hs" => (a, b, false),
                "lt" | "lo" => (a, b, true),
                "le" | "ls" => (b, a, false),
                "gt" | "hi" => (b, a, true),
                _ => return None,
            };
            let difference = self.machine.terms.sub(greater, lesser);
            self.machine.terms.natural(difference).negated_if(negate)
        };
        let outcomes = match (boolean, other) {
            ([], []) => [lit, !lit],
            ([op], [other]) => {
                let other = self.predicate(other);
                [self.combine(op, lit, other)?, self.combine(op, !lit, other)?]
            }
            _ => return None,
        };
        match result {
            Operand::Pair(both) if both.len() == 2 => {
                both.iter().zip(outcomes).for_each(|(one, lit)| self.set(one, Value::Pred(lit)));
            }
            _ => self.set(result, Value::Pred(outcomes[0])),
        }
        Some(())
    }

    /// A shuffle from lane 0, by which kernels tell the compiler that a warp's number is the same in all its lanes.
    fn broadcast(&mut self, result: &Operand, inputs: &[Operand]) -> Option<()> {
        let ([source, lane, clamp, members], ["sync", "idx", "b32"]) = (inputs, &self.instruction.modifiers[..]) else {
            return None;
        };
        let [source, lane, clamp, members] = [source, lane, clamp, members].map(|operand| self.integer(operand));
        let terms = &mut self.machine.terms;
        let members = terms.reduce(members, 32);
        let is_from_leader = [lane, clamp, members].map(|poly| terms.as_constant(poly)) == [0, 31, -1].map(Some);
        if !is_from_leader || terms.traits(source).newest > 0 {
            return None;
        }
        let mut pairs = Vec::new();
        for dim in 3..6 {
            let [own, leader] = [false, true].map(|of_leader| terms.atom(Atom::Index { dim, of_leader }));
            pairs.push((terms.as_atom_id(own)?, leader));
        }
        let value = Value::Int(Rewrite::from_pairs(pairs).poly(terms, source));
        self.set(result, Value::Unknown);
        self.set(if let Operand::Pair(both) = result { both.first()? } else { result }, value);
        Some(())
    }
}
