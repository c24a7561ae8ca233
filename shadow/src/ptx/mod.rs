//! A generic PTX reader. It knows the syntax, and nothing about any instruction.

mod lex;
mod operand;
mod parse;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use operand::{Operand, Reg};
pub(crate) use parse::{Function, Instruction, type_bytes};

use crate::{Error, Param, limits};
use lex::{Lexer, Token};

#[derive(Debug)]
struct Definition {
    /// From `.entry` or `.func` to the closing brace.
    span: Range<usize>,
    is_kernel: bool,
}

/// The text of a module, with an index of its kernels and functions.
#[derive(Debug)]
pub struct Ptx {
    text: String,
    definitions: BTreeMap<String, Definition>,
    runs: bool,
}

impl Ptx {
    pub(crate) fn new(text: Vec<u8>, runs: bool) -> Result<Self, Error> {
        // Only comments and file names can hold other bytes than ASCII.
        let text = String::from_utf8(text).unwrap_or_else(|error| {
            error.as_bytes().iter().map(|&byte| if byte.is_ascii() { char::from(byte) } else { '?' }).collect()
        });
        let definitions = index(&text)?;
        Ok(Self { text, definitions, runs })
    }

    /// The names of the kernels, sorted.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.definitions.iter().filter(|(_, definition)| definition.is_kernel).map(|(name, _)| name.as_str())
    }

    /// The PTX itself.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the device runs code built from this PTX. If not, no template is better than guessed.
    pub fn is_what_runs(&self) -> bool {
        self.runs
    }

    /// The offsets and sizes of a kernel's parameters. This reads only the kernel's header.
    pub fn params(&self, kernel: &str) -> Result<Vec<Param>, Error> {
        match self.definitions.get(kernel) {
            Some(definition) if definition.is_kernel => parse::kernel_params(&self.text[definition.span.clone()]),
            _ => {
                Err(Error::NoSuchKernel { name: kernel.into(), available: self.kernels().map(String::from).collect() })
            }
        }
    }

    /// The text of a kernel or function, if the module defines it.
    pub(crate) fn source(&self, name: &str) -> Option<&str> {
        Some(&self.text[self.definitions.get(name)?.span.clone()])
    }
}

/// Finds the definitions, skipping their bodies.
fn index(text: &str) -> Result<BTreeMap<String, Definition>, Error> {
    let mut lexer = Lexer::new(text);
    if !matches!(lexer.peek(), Some(Token::Dot(_))) {
        return Err(Error::malformed("it is neither PTX, a fatbin nor a cubin"));
    }
    let mut definitions = BTreeMap::new();
    loop {
        let start = lexer.position();
        match lexer.next() {
            None => return Ok(definitions),
            Some(Token::Punct(b'{')) => lexer.skip_block()?,
            Some(Token::Punct(b'}')) => return Err(Error::malformed("a `}` closes nothing")),
            Some(Token::Dot("address_size")) if lexer.next() != Some(Token::Number("64")) => {
                return Err(Error::Unsupported("the PTX does not use 64-bit addresses".into()));
            }
            Some(Token::Dot(kind @ ("entry" | "func"))) => {
                let Some(name) = skip_definition(&mut lexer)? else { continue };
                let definition = Definition { span: start..lexer.position(), is_kernel: kind == "entry" };
                if definitions.insert(name.to_owned(), definition).is_some() {
                    return Err(Error::malformed(format!("`{name}` is defined twice")));
                }
                Error::check_limit(definitions.len(), limits::FUNCTIONS, "functions in a module")?;
            }
            Some(_) => {}
        }
    }
}

/// Moves past a kernel or function. Returns its name, unless it was only declared.
fn skip_definition<'a>(lexer: &mut Lexer<'a>) -> Result<Option<&'a str>, Error> {
    let (mut name, mut depth) = (None, 0_isize);
    loop {
        match lexer.next().ok_or_else(|| Error::malformed("the PTX ends inside a declaration"))? {
            Token::Punct(b'(') => depth += 1,
            Token::Punct(b')') => depth -= 1,
            Token::Word(word) if depth == 0 => name = name.or(Some(word)),
            Token::Dot("pragma") => lexer.skip_statement()?,
            Token::Punct(b';') => return Ok(None),
            Token::Punct(b'{') => {
                lexer.skip_block()?;
                return name.map(Some).ok_or_else(|| Error::malformed("a function has no name"));
            }
            _ => {}
        }
    }
}
