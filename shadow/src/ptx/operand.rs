//! Operands, and the scopes that give their names a meaning.

use std::collections::HashMap;

use super::lex::{Token, literal};
use crate::hash::FastMap;
use crate::{Error, limits};

/// A register or `.param` variable, numbered within its function.
pub(crate) type Reg = usize;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Operand<'a> {
    Reg(Reg),
    /// `!p`
    Not(Reg),
    /// A vector register or a part of a register, whose value is not followed.
    Part(Reg),
    Number(i64),
    /// The address of the kernel parameter with this index.
    Param(usize),
    /// A special register, variable, function or label, with its `.x` if it has one.
    Name(&'a str, &'a str),
    /// `[base + offset]`, without the coordinates that textures and tensors add.
    Address(Box<Operand<'a>>, i64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Operand<'a>>),
    /// `a|b`
    Pair(Vec<Operand<'a>>),
    /// Anything else, such as a constant expression.
    Other,
}

impl Operand<'_> {
    /// Calls `visit` with every register in the operand.
    pub fn for_each_reg(&self, visit: &mut impl FnMut(Reg)) {
        match self {
            Self::Reg(reg) | Self::Not(reg) | Self::Part(reg) => visit(*reg),
            Self::Address(base, _) => base.for_each_reg(visit),
            Self::List(items) | Self::Pair(items) => items.iter().for_each(|item| item.for_each_reg(visit)),
            _ => {}
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Meaning {
    Scalar,
    Vector,
    KernelParam(usize),
    Variable,
}

#[derive(Clone, Copy)]
struct Declaration {
    /// Later declarations have greater numbers.
    number: usize,
    /// The `n` of `%r<n>`.
    count: u32,
    meaning: Meaning,
}

/// A name, and whether it stands for a numbered family such as `%r<8>`.
type Key<'a> = (&'a str, bool);

#[derive(Default)]
pub(super) struct Scopes<'a> {
    names: HashMap<Key<'a>, Vec<Declaration>>,
    declared: Vec<Key<'a>>,
    marks: Vec<usize>,
    declarations: usize,
    registers: FastMap<(usize, u32), Reg>,
}

impl<'a> Scopes<'a> {
    pub fn register_count(&self) -> usize {
        self.registers.len()
    }

    pub fn open(&mut self) -> Result<(), Error> {
        self.marks.push(self.declared.len());
        Error::check_limit(self.marks.len(), limits::SCOPE_DEPTH, "nested scopes")
    }

    pub fn close(&mut self) {
        for key in self.declared.drain(self.marks.pop().unwrap_or(0)..) {
            self.names.get_mut(&key).and_then(Vec::pop);
        }
    }

    pub fn declare(&mut self, name: &'a str, count: Option<u32>, meaning: Meaning) {
        self.declarations += 1;
        let key = (name, count.is_some());
        let declaration = Declaration { number: self.declarations, count: count.unwrap_or(1), meaning };
        self.names.entry(key).or_default().push(declaration);
        self.declared.push(key);
    }

    pub fn resolve(&mut self, name: &'a str) -> Operand<'a> {
        let find = |key: Key<'a>, index: u32| {
            let mut visible = self.names.get(&key)?.iter().rev().take(limits::SCOPE_DEPTH);
            visible.find(|declaration| index < declaration.count).map(|declaration| (*declaration, index))
        };
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let member = name[stem.len()..].parse().ok().and_then(|index| find((stem, true), index));
        let found = member.into_iter().chain(find((name, false), 0)).max_by_key(|(declaration, _)| declaration.number);
        let Some((declaration, index)) = found else { return Operand::Name(name, "") };
        let next = self.registers.len();
        let mut register = || *self.registers.entry((declaration.number, index)).or_insert(next);
        match declaration.meaning {
            Meaning::Scalar => Operand::Reg(register()),
            Meaning::Vector => Operand::Part(register()),
            Meaning::KernelParam(index) => Operand::Param(index),
            Meaning::Variable => Operand::Name(name, ""),
        }
    }

    /// Makes an operand of the tokens between two top-level commas.
    pub fn operand(&mut self, tokens: &[Token<'a>]) -> Operand<'a> {
        use Token::Punct;
        let mut items = |tokens: &[Token<'a>], separator| {
            let items = tokens.split(|token| *token == Punct(separator)).filter(|item| !item.is_empty());
            items.map(|item| self.simple(item)).collect()
        };
        match tokens {
            [Punct(b'['), inner @ .., Punct(b']')] => self.address(inner),
            [Punct(b'{'), inner @ .., Punct(b'}')] | [Punct(b'('), inner @ .., Punct(b')')] => {
                Operand::List(items(inner, b','))
            }
            [Punct(b'{'), inner @ .., Punct(b'}'), Punct(b'|'), last] => {
                let mut all: Vec<_> = items(inner, b',');
                all.push(self.simple(&[*last]));
                Operand::Pair(all)
            }
            [Token::Word(_), Punct(b'|'), Token::Word(_)] => Operand::Pair(items(tokens, b'|')),
            _ if tokens.contains(&Punct(b'[')) => Operand::Address(Box::new(Operand::Other), 0),
            _ => self.simple(tokens),
        }
    }

    fn address(&mut self, tokens: &[Token<'a>]) -> Operand<'a> {
        let first = tokens.split(|token| *token == Token::Punct(b',')).next().unwrap_or_default();
        let (base, offset) = first.split_at(first.len().min(1));
        let offset = match offset {
            [] => Operand::Number(0),
            [Token::Punct(b'+'), rest @ ..] => self.simple(rest),
            _ => self.simple(offset),
        };
        match offset {
            Operand::Number(offset) => Operand::Address(Box::new(self.simple(base)), offset),
            _ => Operand::Address(Box::new(Operand::Other), 0),
        }
    }

    fn simple(&mut self, tokens: &[Token<'a>]) -> Operand<'a> {
        match *tokens {
            [Token::Word(name)] => self.resolve(name),
            [Token::Number(text)] => literal(text).map_or(Operand::Other, Operand::Number),
            [Token::Punct(b'-'), Token::Number(text)] if !text.contains(['f', 'F', 'd', 'D']) || text.contains('x') => {
                literal(text).map_or(Operand::Other, |value| Operand::Number(value.wrapping_neg()))
            }
            [Token::Punct(b'!'), Token::Word(name)] => match self.resolve(name) {
                Operand::Reg(reg) => Operand::Not(reg),
                _ => Operand::Other,
            },
            [Token::Word(name), Token::Dot(part)] => match self.resolve(name) {
                Operand::Reg(reg) | Operand::Part(reg) => Operand::Part(reg),
                _ => Operand::Name(name, part),
            },
            _ => Operand::Other,
        }
    }
}
