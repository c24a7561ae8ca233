//! Parses one kernel or function into a flat list of instructions.

use std::collections::HashMap;

use super::lex::{Lexer, Token, literal};
use super::operand::{Meaning, Operand, Reg, Scopes};
use crate::{Error, Param, limits};

#[derive(Debug)]
pub(crate) struct Instruction<'a> {
    /// The `p` or `!p` after `@`.
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
    /// For a branch, the indexes of the instructions that it may go to.
    pub targets: Vec<usize>,
}

impl Instruction<'_> {
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// The opcode with its modifiers, for messages.
    pub fn mnemonic(&self) -> String {
        self.modifiers.iter().fold(self.opcode.to_owned(), |text, modifier| text + "." + modifier)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Function<'a> {
    /// A function's parameters. A kernel's are in memory instead.
    pub inputs: Vec<Reg>,
    pub outputs: Vec<Reg>,
    /// Always ends with a `ret`.
    pub instructions: Vec<Instruction<'a>>,
    pub register_count: usize,
}

/// The size of a type such as `u32` or `bf16x2`.
pub(crate) fn type_bytes(name: &str) -> Option<usize> {
    Some(match name {
        "b8" | "u8" | "s8" => 1,
        "b16" | "u16" | "s16" | "f16" | "bf16" => 2,
        "b32" | "u32" | "s32" | "f32" | "f16x2" | "bf16x2" => 4,
        "b64" | "u64" | "s64" | "f64" | "texref" | "samplerref" | "surfref" => 8,
        "b128" => 16,
        _ => return None,
    })
}

pub(super) fn kernel_params(source: &str) -> Result<Vec<Param>, Error> {
    let mut parser = Parser::new(source);
    parser.header()?;
    Ok(parser.params)
}

impl<'a> Function<'a> {
    /// Parses the text from `.entry` or `.func` to the closing brace.
    pub fn parse(source: &'a str) -> Result<Self, Error> {
        let mut parser = Parser::new(source);
        parser.header()?;
        parser.body()?;
        parser.link()?;
        Ok(Self { register_count: parser.scopes.register_count(), ..parser.function })
    }
}

enum Label<'a> {
    At(usize),
    /// A `.branchtargets` list.
    Table(Vec<&'a str>),
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    scopes: Scopes<'a>,
    params: Vec<Param>,
    function: Function<'a>,
    /// The current `{ }` scope, as an index of `parents`. Labels are local to their scope.
    scope: usize,
    parents: Vec<Option<usize>>,
    labels: HashMap<(usize, &'a str), Label<'a>>,
    /// The index and scope of each branch.
    branches: Vec<(usize, usize)>,
    tokens: Vec<Token<'a>>,
}

impl<'a> Parser<'a> {
    fn new(source: &'a str) -> Self {
        Self {
            lexer: Lexer::new(source),
            scopes: Scopes::default(),
            params: Vec::new(),
            function: Function::default(),
            scope: 0,
            parents: vec![None],
            labels: HashMap::new(),
            branches: Vec::new(),
            tokens: Vec::new(),
        }
    }

    fn next(&mut self) -> Result<Token<'a>, Error> {
        self.lexer.next().ok_or_else(|| Error::malformed("a function ends too early"))
    }

    fn word(&mut self) -> Result<&'a str, Error> {
        match self.next()? {
            Token::Word(word) => Ok(word),
            _ => Err(Error::malformed("a name is missing")),
        }
    }

    fn count(&mut self) -> Result<u32, Error> {
        let value = if let Token::Number(text) = self.next()? { literal(text) } else { None };
        value.and_then(|value| value.try_into().ok()).ok_or_else(|| Error::malformed("a size or count is invalid"))
    }

    fn expect(&mut self, punct: u8) -> Result<(), Error> {
        if self.lexer.eat(punct) { Ok(()) } else { Err(Error::malformed(format!("a `{}` is missing", punct as char))) }
    }

    fn header(&mut self) -> Result<(), Error> {
        let is_kernel = self.next()? == Token::Dot("entry");
        if self.lexer.eat_dot().is_some() {
            return Err(Error::Unsupported("a function has attributes".into()));
        }
        self.function.outputs = self.param_list(false)?;
        self.word()?;
        self.function.inputs = self.param_list(is_kernel)?;
        while self.next()? != Token::Punct(b'{') {}
        Ok(())
    }

    fn param_list(&mut self, is_kernel: bool) -> Result<Vec<Reg>, Error> {
        let mut registers = Vec::new();
        if !self.lexer.eat(b'(') || self.lexer.eat(b')') {
            return Ok(registers);
        }
        loop {
            let (name, param) = self.param()?;
            if is_kernel {
                Error::check_limit(param.offset + param.size, limits::PARAM_BYTES, "bytes of parameters")?;
                self.scopes.declare(name, None, Meaning::KernelParam(self.params.len()));
                self.params.push(param);
            } else {
                self.scopes.declare(name, None, Meaning::Scalar);
                self.scopes.resolve(name).for_each_reg(&mut |reg| registers.push(reg));
            }
            if !self.lexer.eat(b',') {
                return self.expect(b')').map(|()| registers);
            }
        }
    }

    /// Reads one parameter, and places it after the kernel's last.
    fn param(&mut self) -> Result<(&'a str, Param), Error> {
        let (mut element, mut lanes, mut align, mut is_pointer) = (1, 1, 1, false);
        while let Some(attribute) = self.lexer.eat_dot() {
            match attribute {
                "ptr" => is_pointer = true,
                // After `.ptr`, the alignment is that of the memory pointed to.
                "align" if is_pointer => drop(self.count()?),
                "align" => align = self.count()? as usize,
                "v2" => lanes = 2,
                "v4" => lanes = 4,
                "param" | "reg" | "pred" | "global" | "shared" | "const" | "local" => {}
                _ => {
                    element = type_bytes(attribute).ok_or_else(|| Error::malformed(format!("no type .{attribute}")))?
                }
            }
        }
        let name = self.word()?;
        let mut size = element * lanes;
        let align = align.max(size);
        while self.lexer.eat(b'[') && !self.lexer.eat(b']') {
            size = (size * self.count()? as usize).min(limits::PARAM_BYTES + 1);
            self.expect(b']')?;
        }
        let offset = self.params.last().map_or(0, |last| last.offset + last.size).next_multiple_of(align);
        Ok((name, Param { offset, size, is_pointer }))
    }

    fn body(&mut self) -> Result<(), Error> {
        loop {
            match self.next()? {
                Token::Punct(b'{') => {
                    self.scopes.open()?;
                    self.parents.push(Some(self.scope));
                    self.scope = self.parents.len() - 1;
                }
                Token::Punct(b'}') => {
                    let Some(parent) = self.parents[self.scope] else { break };
                    self.scopes.close();
                    self.scope = parent;
                }
                Token::Punct(b';') => {}
                Token::Dot("loc" | "file") => self.skip_location(),
                Token::Dot("reg" | "param") => self.declaration(Meaning::Scalar)?,
                Token::Dot("local" | "shared" | "global" | "const") => self.declaration(Meaning::Variable)?,
                Token::Dot("pragma" | "extern" | "callprototype" | "calltargets") => self.lexer.skip_statement()?,
                Token::Dot(other) => return Err(Error::Unsupported(format!("unknown directive .{other}"))),
                Token::Punct(b'@') => {
                    let negated = self.lexer.eat(b'!');
                    let tokens = [Token::Punct(b'!'), self.next()?];
                    let guard = self.scopes.operand(&tokens[usize::from(!negated)..]);
                    let opcode = self.word()?;
                    self.instruction(Some(guard), opcode)?;
                }
                Token::Word(name) if self.lexer.eat(b':') => self.label(name)?,
                Token::Word(opcode) => self.instruction(None, opcode)?,
                _ => return Err(Error::malformed("a statement starts with neither an opcode nor a directive")),
            }
        }
        let end = Instruction { guard: None, opcode: "ret", modifiers: vec![], operands: vec![], targets: vec![] };
        self.function.instructions.push(end);
        Ok(())
    }

    /// Source locations have no `;`, and an instruction may follow on the same line.
    fn skip_location(&mut self) {
        let mut ahead = self.lexer.clone();
        loop {
            match ahead.next() {
                Some(Token::Word("function_name")) => _ = ahead.next(),
                Some(Token::Number(_) | Token::Text | Token::Punct(b',' | b'+') | Token::Word("inlined_at")) => {}
                _ => return,
            }
            self.lexer = ahead.clone();
        }
    }

    fn declaration(&mut self, mut meaning: Meaning) -> Result<(), Error> {
        loop {
            match self.next()? {
                Token::Dot("v2" | "v4" | "v8") if matches!(meaning, Meaning::Scalar) => meaning = Meaning::Vector,
                Token::Word(name) => {
                    let count = if self.lexer.eat(b'<') { Some(self.count()?) } else { None };
                    self.scopes.declare(name, count, meaning);
                }
                Token::Punct(b'=') => return self.lexer.skip_statement(),
                Token::Punct(b';') => return Ok(()),
                Token::Dot(_) | Token::Number(_) | Token::Punct(b',' | b'>' | b'[' | b']') => {}
                _ => return Err(Error::malformed("a declaration is invalid")),
            }
        }
    }

    fn label(&mut self, name: &'a str) -> Result<(), Error> {
        let mut label = Label::At(self.function.instructions.len());
        if self.lexer.peek() == Some(Token::Dot("branchtargets")) {
            self.next()?;
            let mut names = vec![self.word()?];
            while self.lexer.eat(b',') {
                names.push(self.word()?);
            }
            self.expect(b';')?;
            label = Label::Table(names);
        }
        match self.labels.insert((self.scope, name), label) {
            Some(_) => Err(Error::malformed(format!("the label `{name}` is defined twice"))),
            None => Ok(()),
        }
    }

    fn instruction(&mut self, guard: Option<Operand<'a>>, opcode: &'a str) -> Result<(), Error> {
        let modifiers = std::iter::from_fn(|| self.lexer.eat_dot()).collect();
        let (mut operands, mut depth, mut after_value) = (Vec::new(), 0_isize, false);
        loop {
            let token = self.next()?;
            // Two values in a row mean that a `;` is missing, and that this instruction would swallow the next.
            let starts_value = matches!(token, Token::Word(_) | Token::Number(_) | Token::Punct(b'@'));
            match token {
                _ if after_value && starts_value => return Err(Error::malformed(format!("no `;` after `{opcode}`"))),
                Token::Punct(b';') if depth != 0 => return Err(Error::malformed("a bracket is not closed")),
                Token::Punct(b',' | b';') if depth == 0 => {
                    if !self.tokens.is_empty() {
                        operands.push(self.scopes.operand(&self.tokens));
                    }
                    self.tokens.clear();
                }
                _ => self.tokens.push(token),
            }
            after_value = !matches!(token, Token::Punct(punct) if !b"]})".contains(&punct));
            match token {
                Token::Punct(b'[' | b'{' | b'(') => depth += 1,
                Token::Punct(b']' | b'}' | b')') => depth -= 1,
                Token::Punct(b';') => break,
                _ => {}
            }
        }
        if opcode == "bra" || opcode == "brx" {
            self.branches.push((self.function.instructions.len(), self.scope));
        }
        self.function.instructions.push(Instruction { guard, opcode, modifiers, operands, targets: Vec::new() });
        Ok(())
    }

    /// Turns the labels of branches into instruction indexes.
    fn link(&mut self) -> Result<(), Error> {
        let find = |scope: usize, name: &'a str| {
            std::iter::successors(Some(scope), |&scope| self.parents[scope])
                .find_map(|scope| self.labels.get(&(scope, name)))
        };
        let place = |scope, name| if let Label::At(index) = find(scope, name)? { Some(*index) } else { None };
        let mut total = 0;
        for &(index, scope) in &self.branches {
            let branch = &mut self.function.instructions[index];
            let targets = match branch.operands.last() {
                Some(Operand::Name(name, "")) => match find(scope, name) {
                    Some(Label::Table(names)) => names.iter().map(|name| place(scope, name)).collect(),
                    _ => place(scope, name).map(|target| vec![target]),
                },
                _ => None,
            };
            branch.targets = targets.ok_or_else(|| Error::malformed("a branch goes to a label that does not exist"))?;
            total += branch.targets.len();
            Error::check_limit(total, limits::STEPS as usize / 8, "branch targets")?;
        }
        Ok(())
    }
}
