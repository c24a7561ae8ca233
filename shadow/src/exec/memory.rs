//! Parameter accesses, and every instruction that writes global memory.

use super::classify::space;
use super::compute::Type;
use super::state::{Field, Value};
use super::{Step, Store};
use crate::Tier;
use crate::ptx::{Operand, type_bytes};
use crate::symbolic::{Atom, Poly, origin};

/// The most fields of a `.param` variable that are remembered.
const FIELDS: usize = 64;
/// The size of a tensor map, and of what `discard` destroys.
const LINE_BYTES: u64 = 128;

/// The members of a vector operand, or a scalar one alone.
fn lanes<'o, 'a>(operand: &'o Operand<'a>) -> &'o [Operand<'a>] {
    if let Operand::List(lanes) = operand { lanes } else { std::slice::from_ref(operand) }
}

impl Step<'_, '_> {
    fn address(&mut self, operand: &Operand) -> Option<Poly> {
        let Operand::Address(base, offset) = operand else { return None };
        let base = self.integer(base);
        Some(self.machine.terms.offset(base, (*offset).into()))
    }

    fn element_bytes(&self) -> Option<usize> {
        self.instruction.modifiers.iter().rev().find_map(|name| type_bytes(name))
    }

    fn lane_count(&self) -> Option<usize> {
        let mut counts = self.instruction.modifiers.iter().filter_map(|name| name.strip_prefix('v')?.parse().ok());
        counts.next().or(Some(1)).filter(|count| (1..=64).contains(count))
    }

    /// A load from the kernel's parameters or from a `.param` variable. Other loads are not followed.
    pub(super) fn load(&mut self) -> Option<()> {
        let [result, source @ Operand::Address(base, offset)] = &self.instruction.operands[..] else { return None };
        let kind = Type::parse(self.instruction.modifiers.last()?)?;
        let bytes = kind.bits as usize / 8;
        if lanes(result).len() != self.lane_count()? {
            return None;
        }
        let record = if let Value::Record(record) = self.value(base) { Some(record as usize) } else { None };
        let address = if record.is_none() { self.address(source)? } else { Poly::ZERO };
        for (index, lane) in lanes(result).iter().enumerate() {
            let within = (index * bytes) as i128;
            let value = match record {
                Some(record) => self.read_record(record, i128::from(*offset) + within, bytes)?,
                None => self.read_params(address, within, bytes)?,
            };
            let value = self.machine.terms.wrap(value, kind.bits, kind.signed);
            self.set(lane, Value::Int(value));
        }
        Some(())
    }

    fn read_record(&self, record: usize, offset: i128, bytes: usize) -> Option<Poly> {
        let fields = &self.machine.records[record];
        fields.iter().find(|field| field.offset == offset && field.bytes >= bytes).map(|field| field.value)
    }

    fn read_params(&mut self, address: Poly, within: i128, bytes: usize) -> Option<Poly> {
        let (terms, params) = (&mut self.machine.terms, self.machine.params);
        if terms.origin(address) & !origin::NUMBER != origin::PARAMS {
            return None;
        }
        let base = terms.atom(Atom::ParamBase);
        let offset = terms.sub(address, base);
        let offset = terms.as_constant(offset).and_then(|offset| usize::try_from(offset + within).ok());
        let size = params.last().map_or(0, |last| last.offset + last.size);
        let Some(offset) = offset.filter(|offset| offset.saturating_add(bytes) <= size) else {
            // An element of an array in a by-value struct.
            return Some(terms.opaque(origin::ARGUMENT));
        };
        let value = terms.atom(Atom::Param { offset, bytes });
        if params.binary_search_by_key(&offset, |param| param.offset).is_ok_and(|index| params[index].is_pointer) {
            terms.mark_pointer(value);
        }
        Some(value)
    }

    /// A store to a `.param` variable, which passes an argument or a result.
    pub(super) fn store_param(&mut self) -> Option<()> {
        let [Operand::Address(variable, offset), source] = &self.instruction.operands[..] else { return None };
        let bytes = self.element_bytes()?;
        if lanes(source).len() != self.lane_count()? {
            return None;
        }
        let mut fields = match self.value(variable) {
            Value::Record(record) => self.machine.records[record as usize].clone(),
            Value::Unknown => Vec::new(),
            _ => return None,
        };
        for (index, lane) in lanes(source).iter().enumerate() {
            let offset = i128::from(*offset) + (index * bytes) as i128;
            fields
                .retain(|field| field.offset + field.bytes as i128 <= offset || field.offset >= offset + bytes as i128);
            if fields.len() < FIELDS && Type::parse(self.instruction.modifiers.last()?).is_some() {
                fields.push(Field { offset, bytes, value: self.integer(lane) });
            }
        }
        self.machine.terms.charge(fields.len());
        self.machine.records.push(fields);
        self.set(variable, Value::Record(self.machine.records.len() as u32 - 1));
        Some(())
    }

    /// Records what a writing instruction may touch.
    pub(super) fn write(&mut self) {
        if !self.machine.is_rehearsal && self.describe_write().is_none() {
            let reason = format!("there is no telling where `{}` writes", self.instruction.mnemonic());
            self.machine.doubt(Tier::Unknown, reason);
        }
    }

    fn describe_write(&mut self) -> Option<()> {
        let instruction = self.instruction;
        let Some(mut facts) = self.facts() else { return Some(()) };
        let mut address = self.address(instruction.operands.get(usize::from(instruction.opcode == "atom"))?)?;
        let width = match instruction.opcode {
            "st" if instruction.has("bulk") => return Some(()),
            "st" | "atom" | "red" => (self.element_bytes()? * self.lane_count()?) as u64,
            "discard" | "tensormap" => LINE_BYTES,
            "cp" if instruction.has("tensor") => {
                // A tensor map that is passed by value holds the address of its tensor.
                let is_argument = self.machine.terms.origin(address) & !origin::NUMBER == origin::PARAMS;
                let reason = "a tensor copy writes wherever its tensor map says";
                self.machine.doubt(if is_argument { Tier::Guessed } else { Tier::Unknown }, reason.into());
                return Some(());
            }
            "cp" if instruction.has("bulk") => {
                let size = self.typed(instruction.operands.get(2)?, Type { bits: 32, signed: false });
                let byte = self.any(u32::MAX);
                let terms = &mut self.machine.terms;
                let beyond = terms.sub(byte, size);
                let beyond = terms.natural(beyond);
                if !terms.assume(&mut facts, !beyond) {
                    return Some(());
                }
                address = terms.add(address, if terms.traits(size).opaque { size } else { byte });
                1
            }
            "wmma" => self.matrix_lines(&mut address)?,
            // Surfaces and multicast addresses stand for memory at other addresses.
            _ => return None,
        };
        self.machine.stores.push(Store { address, width, is_generic: space(instruction).is_none(), facts });
        Some(())
    }

    fn any(&mut self, most: u32) -> Poly {
        let id = self.machine.terms.fresh_id();
        self.machine.terms.atom(Atom::Any { id, most })
    }

    /// Moves `address` to any row or column of the matrix that `wmma.store` writes, and gives the size of one.
    fn matrix_lines(&mut self, address: &mut Poly) -> Option<u64> {
        let instruction = self.instruction;
        let (rows, columns) = instruction.modifiers.iter().find_map(|name| {
            let (rows, rest) = name.strip_prefix('m')?.split_once('n')?;
            Some((rows.parse::<u8>().ok()?, rest.split_once('k')?.0.parse::<u8>().ok()?))
        })?;
        let (count, length) = if instruction.has("col") { (columns, rows) } else { (rows, columns) };
        let bytes = self.element_bytes()?;
        let stride = match instruction.operands.get(2) {
            Some(stride) => self.typed(stride, Type { bits: 32, signed: false }),
            None => self.machine.terms.constant(length.into()),
        };
        let line = self.any(count.checked_sub(1)?.into());
        let start = self.machine.terms.mul(line, stride);
        *address = self.machine.terms.add_scaled(*address, bytes as i128, start);
        Some(u64::from(length) * bytes as u64)
    }
}
