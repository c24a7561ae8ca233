//! What the names in a function stand for, scope by scope.

use std::collections::HashMap;

use crate::ir::Operand;
use crate::lex::Cursor;

#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    pub symbols: HashMap<&'a str, Operand>,
    /// `%r<8>` as prefix, first register and count.
    pub families: HashMap<&'a str, (usize, usize)>,
    pub labels: HashMap<&'a str, usize>,
    pub tables: HashMap<&'a str, Cursor<'a>>,
}

/// The names that one instruction can see.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub scopes: &'a [Scope<'a>],
    pub innermost: usize,
}

impl<'a> Names<'a> {
    fn outward(self) -> impl Iterator<Item = &'a Scope<'a>> {
        std::iter::successors(self.scopes.get(self.innermost), move |scope| self.scopes.get(scope.parent?))
    }

    pub fn symbol(self, name: &str) -> Option<Operand> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let member = |scope: &Scope| {
            let &(first, count) = scope.families.get(prefix)?;
            let index = name[prefix.len()..].parse::<usize>().ok().filter(|&index| index < count)?;
            Some(Operand::Register((first + index) as u32))
        };
        self.outward().find_map(|scope| scope.symbols.get(name).copied().or_else(|| member(scope)))
    }

    pub fn label(self, name: &str) -> Option<usize> {
        self.outward().find_map(|scope| scope.labels.get(name).copied())
    }

    /// The labels of a `.branchtargets` list.
    pub fn table(self, name: &str) -> Option<Cursor<'a>> {
        self.outward().find_map(|scope| scope.tables.get(name).copied())
    }
}
