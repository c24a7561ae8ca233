//! Declarations and scopes. Instructions are set aside, and decoded once every name is known.

use crate::ir::{Function, Operand, Program, Type};
use crate::lex::{self, Cursor};
use crate::memory::{CODE_WINDOW, PARAM_WINDOW};
use crate::names::{Names, Scope};
use crate::{Error, Param, Variable, decode, operand};

const MAX_REGISTERS: usize = 1 << 20;
/// For the static shared memory of a module, and for one frame or parameter block.
const MAX_SPACE: usize = 1 << 24;

/// What precedes the names in a declaration.
struct Attributes {
    ty: Type,
    align: usize,
}

struct Parser<'a> {
    at: Cursor<'a>,
    program: Program,
    scopes: Vec<Scope<'a>>,
    scope: usize,
    /// Function, scope and text of each instruction.
    statements: Vec<(usize, usize, Cursor<'a>)>,
}

pub fn module(text: &str) -> Result<Program, Error> {
    let tokens = lex::tokens(text);
    let (at, scopes) = (Cursor::new(&tokens), vec![Scope::default()]);
    let mut parser = Parser { at, program: Program::default(), scopes, scope: 0, statements: Vec::new() };
    parser.top_level()?;
    let Parser { mut program, scopes, statements, .. } = parser;
    for (function, innermost, text) in statements {
        program.functions[function].code.push(decode::instruction(text, Names { scopes: &scopes, innermost })?);
    }
    program.static_shared = program.static_shared.next_multiple_of(1024);
    Ok(program)
}

impl<'a> Parser<'a> {
    fn top_level(&mut self) -> Result<(), Error> {
        self.at.expect(".version")?;
        self.at.take()?;
        while !self.at.peek().is_empty() {
            let line = self.at.line();
            match self.at.take()? {
                ".target" => while self.at.take().is_ok() && self.at.eat(",") {},
                ".address_size" => self.at.expect("64")?,
                ".file" => self.at.skip_line(line),
                ".section" => _ = self.at.until("}")?,
                ".pragma" => _ = self.at.until(";")?,
                ".visible" | ".extern" | ".weak" | ".common" => {}
                kind @ (".entry" | ".func") => self.function(kind == ".entry")?,
                space @ (".global" | ".const" | ".shared") => self.declaration(space, &mut Function::default())?,
                other => return Err(Error::Parse { line, reason: format!("unexpected `{other}`") }),
            }
        }
        Ok(())
    }

    fn enter_scope(&mut self) {
        self.scopes.push(Scope { parent: Some(self.scope), ..Scope::default() });
        self.scope = self.scopes.len() - 1;
    }

    fn function(&mut self, is_kernel: bool) -> Result<(), Error> {
        let mut function = Function { is_kernel, ..Function::default() };
        self.enter_scope();
        function.results = self.params(&mut function)?;
        let name = self.at.take()?;
        function.name = name.to_owned();
        function.params = self.params(&mut function)?;
        while !matches!(self.at.peek(), "{" | ";") {
            match self.at.take()? {
                ".reqntid" => function.required_block = Some(self.dimensions()?),
                ".pragma" => _ = self.at.until(";")?,
                _ => {}
            }
        }
        let fresh = Operand::Constant(CODE_WINDOW + self.program.functions.len() as u64);
        let index = match *self.scopes[0].symbols.entry(name).or_insert(fresh) {
            Operand::Constant(address) if address >= CODE_WINDOW => (address - CODE_WINDOW) as usize,
            _ => return Err(self.at.error(format!("`{name}` is already a variable"))),
        };
        if index == self.program.functions.len() {
            self.program.functions.push(function.clone());
        }
        if self.at.take()? == "{" {
            if self.program.functions[index].is_defined {
                return Err(self.at.error(format!("`{name}` is defined twice")));
            }
            self.body(index, &mut function)?;
            self.program.functions[index] = Function { is_defined: true, ..function };
        }
        self.scope = 0;
        Ok(())
    }

    fn dimensions(&mut self) -> Result<[u32; 3], Error> {
        let mut dimensions = [1; 3];
        for dimension in &mut dimensions {
            *dimension = self.at.size()? as u32;
            if !self.at.eat(",") {
                break;
            }
        }
        Ok(dimensions)
    }

    fn params(&mut self, function: &mut Function) -> Result<Vec<Param>, Error> {
        let (mut params, mut block) = (Vec::new(), 0);
        if !self.at.eat("(") {
            return Ok(params);
        }
        while !self.at.eat(")") {
            self.at.expect(".param")?;
            let attributes = self.attributes()?;
            let name = self.at.take()?;
            let size = self.extent(attributes.ty)?;
            let space = if function.is_kernel { &mut block } else { &mut function.frame };
            let offset = self.reserve(space, size, attributes.align)?;
            let symbol = if function.is_kernel {
                Operand::Constant(PARAM_WINDOW + offset as u64)
            } else {
                Operand::Argument { offset: offset as u32, size: size as u32 }
            };
            self.scopes[self.scope].symbols.insert(name, symbol);
            params.push(Param { offset, size });
            self.at.eat(",");
        }
        Ok(params)
    }

    fn body(&mut self, index: usize, function: &mut Function) -> Result<(), Error> {
        let mut count = 0;
        while self.scope != 0 {
            let (start, line) = (self.at, self.at.line());
            match self.at.take()? {
                "{" => self.enter_scope(),
                "}" => self.scope = self.scopes[self.scope].parent.unwrap_or(0),
                ";" => {}
                ".loc" => self.at.skip_line(line),
                ".pragma" => _ = self.at.until(";")?,
                space if space.starts_with('.') => self.declaration(space, function)?,
                label if self.at.eat(":") => {
                    if self.at.eat(".branchtargets") {
                        let targets = self.at.until(";")?;
                        self.scopes[self.scope].tables.insert(label, targets);
                    } else if self.at.eat(".callprototype") || self.at.eat(".calltargets") {
                        self.at.until(";")?;
                    } else {
                        self.scopes[self.scope].labels.insert(label, count);
                    }
                }
                _ => {
                    self.at = start;
                    self.statements.push((index, self.scope, self.at.until(";")?));
                    count += 1;
                }
            }
        }
        Ok(())
    }

    fn attributes(&mut self) -> Result<Attributes, Error> {
        let (mut ty, mut align, mut pointer) = (None, 1, false);
        while self.at.peek().starts_with('.') {
            for word in self.at.take()?.split('.').skip(1) {
                match word {
                    // After `.ptr` the alignment is that of what is pointed to.
                    "align" if pointer => _ = self.at.size()?,
                    "align" => align = self.at.size()?,
                    "ptr" => pointer = true,
                    "global" | "shared" | "const" | "local" if pointer => {}
                    "attribute" => _ = self.at.until(")")?,
                    _ => ty = Some(Type::named(word).ok_or_else(|| self.at.error(format!("unknown type `.{word}`")))?),
                }
            }
        }
        let ty = ty.ok_or_else(|| self.at.error("a declaration has no type"))?;
        Ok(Attributes { ty, align: align.max(ty.bytes()).max(1) })
    }

    /// Reads the array dimensions after a name and gives the size in bytes, which is 0 for `[]`.
    fn extent(&mut self, element: Type) -> Result<usize, Error> {
        let mut size = element.bytes();
        while self.at.eat("[") {
            size = size.saturating_mul(if self.at.peek() == "]" { 0 } else { self.at.size()? });
            self.at.expect("]")?;
        }
        if size > u32::MAX as usize { Err(self.at.error("an array is larger than 4 GiB")) } else { Ok(size) }
    }

    fn reserve(&self, used: &mut usize, size: usize, align: usize) -> Result<usize, Error> {
        let offset = used.next_multiple_of(align);
        *used = offset + size;
        if *used > MAX_SPACE { Err(self.at.error("more than 16 MiB in one state space")) } else { Ok(offset) }
    }

    fn declaration(&mut self, directive: &str, function: &mut Function) -> Result<(), Error> {
        // The type may follow the space without a blank, as in `.reg.b32`.
        let (space, attributes) = match directive[1..].split_once('.').map(|(space, ty)| (space, Type::named(ty))) {
            Some((space, Some(ty))) => (space, Attributes { ty, align: ty.bytes().max(1) }),
            _ => (&directive[1..], self.attributes()?),
        };
        loop {
            let name = self.at.take()?;
            if space == "reg" {
                self.registers(name, function)?;
            } else {
                let symbol = self.variable(space, name, &attributes, function)?;
                self.scopes[self.scope].symbols.insert(name, symbol);
            }
            if !self.at.eat(",") {
                return self.at.expect(";");
            }
        }
    }

    fn registers(&mut self, name: &'a str, function: &mut Function) -> Result<(), Error> {
        let (scope, first) = (&mut self.scopes[self.scope], function.registers);
        if self.at.eat("<") {
            let count = self.at.size()?;
            self.at.expect(">")?;
            scope.families.insert(name, (first, count));
            function.registers += count;
        } else {
            scope.symbols.insert(name, Operand::Register(first as u32));
            function.registers += 1;
        }
        if function.registers > MAX_REGISTERS { Err(self.at.error("too many registers")) } else { Ok(()) }
    }

    fn variable(
        &mut self,
        space: &str,
        name: &str,
        &Attributes { ty, align }: &Attributes,
        function: &mut Function,
    ) -> Result<Operand, Error> {
        let size = self.extent(ty)?;
        Ok(match space {
            "local" => Operand::Local(self.reserve(&mut function.frame, size, align)? as u32),
            "param" => {
                Operand::Argument { offset: self.reserve(&mut function.frame, size, align)? as u32, size: size as u32 }
            }
            "shared" if size == 0 => Operand::DynamicShared,
            "shared" => {
                let mut used = self.program.static_shared;
                let offset = self.reserve(&mut used, size, align)?;
                self.program.static_shared = used;
                Operand::Constant(offset as u64)
            }
            "global" | "const" => {
                let initial = if self.at.eat("=") { self.initializer(ty)? } else { Vec::new() };
                let size = size.max(initial.len());
                self.program.variables.push(Variable { name: name.to_owned(), size, initial, address: None });
                Operand::Variable(self.program.variables.len() as u32 - 1)
            }
            _ => return Err(self.at.error(format!("unknown state space `.{space}`"))),
        })
    }

    fn initializer(&mut self, ty: Type) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        while self.at.peek() != ";" {
            if self.at.eat("{") || self.at.eat("}") || self.at.eat(",") {
                continue;
            }
            let names = Names { scopes: &self.scopes, innermost: self.scope };
            match operand::term(&mut self.at, names, ty) {
                Some(Operand::Constant(value)) => bytes.extend(&value.to_le_bytes()[..ty.bytes()]),
                _ => return Err(self.at.error("only numbers and functions can initialise a variable")),
            }
        }
        Ok(bytes)
    }
}
