//! The operands of an instruction.

use crate::float;
use crate::ir::{Operand, Relation, Round, Special, Type};
use crate::lex::{self, Cursor};
use crate::names::Names;

/// Reads comma-separated operands to the end of the statement. Each is a list: one term, the terms of a vector, of an
/// argument list or of `p|q`, or the base and offset of an address. `ty` is the type of float literals.
pub fn groups(mut at: Cursor, names: Names, ty: Type) -> Option<Vec<Vec<Operand>>> {
    let mut groups = Vec::new();
    while !at.peek().is_empty() {
        groups.push(group(&mut at, names, ty)?);
        if !at.eat(",") && !at.peek().is_empty() {
            return None;
        }
    }
    Some(groups)
}

pub fn group(at: &mut Cursor, names: Names, ty: Type) -> Option<Vec<Operand>> {
    if at.eat("[") {
        let base = term(at, names, ty)?;
        let offset = if at.eat("+") || at.peek() == "-" { term(at, names, ty)? } else { Operand::Constant(0) };
        return at.eat("]").then(|| vec![base, offset]);
    }
    let mut terms = Vec::new();
    if let Some((_, close)) = [("{", "}"), ("(", ")")].into_iter().find(|(open, _)| at.eat(open)) {
        while !at.eat(close) {
            terms.push(term(at, names, ty)?);
            at.eat(",");
        }
    } else {
        terms.push(term(at, names, ty)?);
        if at.eat("|") {
            terms.push(term(at, names, ty)?);
        }
    }
    Some(terms)
}

pub fn term(at: &mut Cursor, names: Names, ty: Type) -> Option<Operand> {
    match at.take().ok()? {
        "_" => Some(Operand::Sink),
        "!" => match names.symbol(at.take().ok()?)? {
            Operand::Register(register) => Some(Operand::Not(register)),
            _ => None,
        },
        "-" => literal(at.take().ok()?, true, ty).map(Operand::Constant),
        "WARP_SZ" => Some(Operand::Constant(32)),
        text if text.starts_with(|c: char| c.is_ascii_digit()) => literal(text, false, ty).map(Operand::Constant),
        name => names.symbol(name).or_else(|| special(name).map(Operand::Special)),
    }
}

fn literal(text: &str, negative: bool, ty: Type) -> Option<u64> {
    if let Some(value) = lex::integer(text) {
        return Some(if negative { value.wrapping_neg() } else { value });
    }
    let double = Type { bits: 64, ..Type::F32 };
    let (written, bits) = match text.split_at_checked(2)? {
        ("0f" | "0F", digits) => (Type::F32, u64::from_str_radix(digits, 16).ok()?),
        ("0d" | "0D", digits) => (double, u64::from_str_radix(digits, 16).ok()?),
        _ => (double, text.parse::<f64>().ok()?.to_bits()),
    };
    let bits = bits ^ u64::from(negative) << (written.bits - 1);
    let fits = written == ty || !ty.is_float();
    Some(if fits { bits } else { float::encode(ty, float::decode(written, bits), Round::Nearest) })
}

fn special(name: &str) -> Option<Special> {
    if let Some((register, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)? as u8;
        return match register {
            "%tid" => Some(Special::Tid(axis)),
            "%ntid" => Some(Special::Ntid(axis)),
            "%ctaid" => Some(Special::Ctaid(axis)),
            "%nctaid" => Some(Special::Nctaid(axis)),
            _ => None,
        };
    }
    match name {
        "%laneid" => Some(Special::Lane),
        "%warpid" => Some(Special::Warp),
        "%dynamic_smem_size" => Some(Special::DynamicSharedSize),
        "%clock" | "%clock64" | "%globaltimer" => Some(Special::Clock),
        _ => name.strip_prefix("%lanemask_").and_then(relation).map(Special::LaneMask),
    }
}

pub fn relation(name: &str) -> Option<Relation> {
    let (name, unordered) = name.strip_suffix('u').map_or((name, 0), |name| (name, Relation::UNORDERED));
    let outcomes = match name {
        "eq" => Relation::EQUAL,
        "ne" => Relation::LESS | Relation::GREATER,
        "lt" | "lo" => Relation::LESS,
        "le" | "ls" => Relation::LESS | Relation::EQUAL,
        "gt" | "hi" => Relation::GREATER,
        "ge" | "hs" => Relation::GREATER | Relation::EQUAL,
        "num" => Relation::LESS | Relation::EQUAL | Relation::GREATER,
        "nan" => Relation::UNORDERED,
        _ => return None,
    };
    Some(Relation(outcomes | unordered))
}
